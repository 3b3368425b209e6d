// SPDX-License-Identifier: GPL-2.0 OR MIT
/* Takes system memory the way NVIDIA's driver does on GB10: pages that are charged to no process or
 * cgroup, in a loop that no signal interrupts, with flags that reclaim hard but never call the OOM killer.
 */
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/shrinker.h>
#include <linux/version.h>

#include "module.h"

/* QEMU's PCI test device, which the harness plugs in to mark its guests. */
#define MARKER_VENDOR 0x1b36
#define MARKER_DEVICE 0x0005
/* The driver's default from release 590: pools of 4K, 64K and 2M pages. */
#define POOLS_ON 0x211

static bool pools;
module_param(pools, bool, 0644);
MODULE_PARM_DESC(pools, "Keep freed pages until a shrinker asks for them");

struct pages {
    struct list_head list;
    unsigned long count;
};

struct client {
    struct mutex lock;
    struct pages pages;
};

static struct pages pool = {LIST_HEAD_INIT(pool.list)};
static DEFINE_SPINLOCK(pool_lock);

static void push(struct pages *pages, struct page *page)
{
    list_add(&page->lru, &pages->list);
    pages->count++;
}

static struct page *pop(struct pages *pages)
{
    struct page *page = list_first_entry_or_null(&pages->list, struct page, lru);

    if (page) {
        list_del(&page->lru);
        pages->count--;
    }
    return page;
}

static struct page *pop_pool(void)
{
    struct page *page;

    spin_lock(&pool_lock);
    page = pop(&pool);
    spin_unlock(&pool_lock);
    return page;
}

static void shrink_client(struct client *client, unsigned long count)
{
    while (client->pages.count > count) {
        struct page *page = pop(&client->pages);

        if (pools) {
            spin_lock(&pool_lock);
            push(&pool, page);
            spin_unlock(&pool_lock);
        } else {
            __free_page(page);
        }
        cond_resched();
    }
}

static int grow_client(struct client *client, unsigned long count)
{
    unsigned long before = client->pages.count;

    while (client->pages.count < count) {
        struct page *page = pop_pool() ?: alloc_page(GFP_KERNEL | __GFP_RETRY_MAYFAIL | __GFP_NOWARN);

        if (!page) {
            shrink_client(client, before);
            pr_err("NVRM: simulated driver: Out of memory [NV_ERR_NO_MEMORY] from _memdescAllocInternal\n");
            return -ENOMEM;
        }
        push(&client->pages, page);
        cond_resched();
    }
    return 0;
}

static long client_ioctl(struct file *file, unsigned int command, unsigned long bytes)
{
    struct client *client = file->private_data;
    unsigned long count = DIV_ROUND_UP(bytes, PAGE_SIZE);
    int result;

    if (command != GPUSIM_RESIZE)
        return -ENOTTY;
    mutex_lock(&client->lock);
    shrink_client(client, count);
    result = grow_client(client, count);
    mutex_unlock(&client->lock);
    return result;
}

static int client_open(struct inode *inode, struct file *file)
{
    struct client *client = kzalloc(sizeof(*client), GFP_KERNEL);

    if (!client)
        return -ENOMEM;
    mutex_init(&client->lock);
    INIT_LIST_HEAD(&client->pages.list);
    file->private_data = client;
    return 0;
}

static int client_release(struct inode *inode, struct file *file)
{
    shrink_client(file->private_data, 0);
    kfree(file->private_data);
    return 0;
}

static const struct file_operations operations = {
    .owner = THIS_MODULE,
    .open = client_open,
    .release = client_release,
    .unlocked_ioctl = client_ioctl,
};

static struct miscdevice device = {
    .minor = MISC_DYNAMIC_MINOR,
    .name = GPUSIM_NAME,
    .fops = &operations,
    .mode = 0666,
};

static unsigned long drain_pool(unsigned long most)
{
    unsigned long freed = 0;
    struct page *page;

    for (; freed < most && (page = pop_pool()); freed++)
        __free_page(page);
    return freed;
}

static unsigned long pool_count(struct shrinker *shrinker, struct shrink_control *control)
{
    return READ_ONCE(pool.count) ?: SHRINK_EMPTY;
}

static unsigned long pool_scan(struct shrinker *shrinker, struct shrink_control *control)
{
    return drain_pool(control->nr_to_scan) ?: SHRINK_STOP;
}

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 7, 0)
static struct shrinker shrinker = {.count_objects = pool_count, .scan_objects = pool_scan, .seeks = 1};

static int start_shrinker(void) { return register_shrinker(&shrinker, GPUSIM_NAME); }
static void stop_shrinker(void) { unregister_shrinker(&shrinker); }
#else
static struct shrinker *shrinker;

static int start_shrinker(void)
{
    shrinker = shrinker_alloc(0, GPUSIM_NAME);
    if (!shrinker)
        return -ENOMEM;
    shrinker->count_objects = pool_count;
    shrinker->scan_objects = pool_scan;
    shrinker->seeks = 1;
    shrinker_register(shrinker);
    return 0;
}

static void stop_shrinker(void) { shrinker_free(shrinker); }
#endif

static int show_params(struct seq_file *file, void *unused)
{
    seq_printf(file, "EnableSystemMemoryPools: %d\n", pools ? POOLS_ON : 0);
    return 0;
}

static int __init gpusim_init(void)
{
    static const struct pci_device_id marker[] = {{PCI_DEVICE(MARKER_VENDOR, MARKER_DEVICE)}, {}};
    int result;

    if (!pci_dev_present(marker)) {
        pr_err(GPUSIM_NAME ": this module exhausts memory, and loads only in the test guest\n");
        return -ENODEV;
    }
    result = start_shrinker();
    if (result)
        return result;
    result = misc_register(&device);
    if (result) {
        stop_shrinker();
        return result;
    }
    proc_create_single("params", 0444, proc_mkdir("driver/nvidia", NULL), show_params);
    return 0;
}

static void __exit gpusim_exit(void)
{
    remove_proc_subtree("driver/nvidia", NULL);
    misc_deregister(&device);
    stop_shrinker();
    drain_pool(ULONG_MAX);
}

module_init(gpusim_init);
module_exit(gpusim_exit);
MODULE_DESCRIPTION("Stand-in for a unified-memory GPU driver's page allocation");
MODULE_LICENSE("Dual MIT/GPL");
