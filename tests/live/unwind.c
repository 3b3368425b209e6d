/*
 * Leaves a probed call other than by returning, as a signal's handler can, and then asks for too much.
 * The stand-in locks a mutex inside each call, so our own pthread_mutex_lock() plays the handler.
 */
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unwind.h>

int cuInit(int), cuMemAlloc_v2(long *, long), cuMemFree_v2(long);
static void (*inside)(void);
static jmp_buf back;
static long address;
static const char *outcome = "did not reach main";
int main(int count, char **words);

int pthread_mutex_lock(void *mutex)
{
	void (*handler)(void) = inside;

	inside = 0;
	if (handler)
		handler();
	return 0;
}

int pthread_mutex_unlock(void *mutex) { return 0; }

static void jump(void) { longjmp(back, 1); }

static void note_fault(int signal)
{
	outcome = "faulted";
	jump();
}

static _Unwind_Reason_Code look_for_main(struct _Unwind_Context *frame, void *unused)
{
	if (_Unwind_GetRegionStart(frame) == (_Unwind_Ptr)main)
		outcome = "reached main";
	return _URC_NO_REASON;
}

/* The walk with which backtrace(), an exception and a thread's cancellation all begin. */
static void unwind(void) { _Unwind_Backtrace(look_for_main, 0); }

static __attribute__((noinline)) int from_deeper(long size)
{
	volatile char frame[4096] = {};

	return cuMemAlloc_v2(&address, size) + frame[0];
}

int main(int count, char **words)
{
	cuInit(0);
	signal(SIGSEGV, note_fault);
	inside = strcmp(words[1], "jump") ? unwind : jump;
	if (!setjmp(back) && !cuMemAlloc_v2(&address, 1 << 20))
		cuMemFree_v2(address);
	if (count > 2)
		printf("%d ", from_deeper(2L << 30));
	else
		printf("%d ", cuMemAlloc_v2(&address, 2L << 30));
	printf("%d %s\n", from_deeper(3 << 20), outcome);
	fflush(stdout);
	getchar();
}
