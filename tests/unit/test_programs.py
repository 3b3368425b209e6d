"""What a command line is called, and what of it is never shown."""

import shlex

import pytest

from tests.unit.policy_host import new_process
from watchdogd.base.masking import masked_source, masked_words
from watchdogd.host.programs import Program, program_of
from watchdogd.host.sensors.cgroups import Placement
from watchdogd.host.sensors.details import Details

HUB = "/home/a/.cache/huggingface/hub"
NAMES = {
    "python /srv/train.py --model SECRET SECRET": "train.py",
    "/v/bin/python3.12 -u -X faulthandler -Wignore -W error -- train.py": "train.py",
    "python -um lab.train SECRET": "lab.train",
    "python -mlab.train": "lab.train",
    "python lab/__main__.py": "lab",
    "python -m ipykernel_launcher -f SECRET.json": "ipykernel",
    "python -c SECRET SECRET": "",
    "python -ucSECRET SECRET": "",
    "python - SECRET": "",
    "python --unknown SECRET": "",
    "python -m": "",
    "python -m joblib.externals.loky.backend.popen_loky_posix": "",
    "./a.out SECRET": "",
    "ray::Trainer.step": "ray::Trainer",
    "ray::ServeReplica:app:Llm.handle_request": "ray::ServeReplica:app:Llm",
    "python /v/bin/vllm serve Qwen/Qwen3-8B --api-key SECRET": "vllm Qwen/Qwen3-8B",
    "python /v/bin/vllm serve --api-key SECRET": "vllm",
    "python /v/bin/vllm serve /models/a --served_model_name=chat": "vllm chat",
    "python /v/bin/vllm bench latency": "vllm",
    f"python -m vllm.entrypoints.openai.api_server --model {HUB}/models--org--m-7b/snapshots/0a1b": "vllm org/m-7b",
    "python -m sglang.launch_server --model-path /data/llama/": "sglang llama",
    "python vllm_eval.py SECRET": "vllm_eval.py",
    "python vllm.py serve SECRET": "vllm.py",
    "llama-server SECRET": "",
    "python /v/bin/trtllm-serve org/m": "trtllm-serve org/m",
    "llama-server -m https://me:SECRET@host/a/b.gguf?sig=SECRET/SECRET": "llama-server b.gguf",
    "llama-server -m https://me:SECRET@host": "",
}
COMMANDS = {
    "vllm serve m --api-key SECRET SECRET --port 1": "vllm serve m --api-key *** --port 1",
    "a --token=SECRET '--db.password=SECRET SECRET' b": "a --token=*** --db.password=*** b",
    "env HF_TOKEN=SECRET AWS_SECRET_ACCESS_KEY=SECRET a": "env HF_TOKEN=*** AWS_SECRET_ACCESS_KEY=*** a",
    "a https://me:SEC/R@ET@host/x https://host/y?sig=SECRET": "a https://***@host/x https://host/y?***",
    "a --token-value SECRET --secret_string=SECRET": "a --token-value *** --secret_string=***",
    "sh -c 'HF_TOKEN=SECRET a'": "sh -c HF_TOKEN=***",
    "sh -c 'cd x; HF_TOKEN=SECRET a --key \"S T\" --pass S b'": "sh -c cd x; HF_TOKEN=*** a --key *** --pass *** b",
    'a \'{"api_key": "SECRET", "n": 1}\'': 'a {"api_key": ***, "n": 1}',
    "curl -H 'Authorization: Bearer SECRET'": "curl -H Authorization: ***",
    f"a hf_{'x' * 34} sk-{'x' * 40}": "a hf_*** sk-***",
}


@pytest.mark.parametrize(("command", "name"), NAMES.items())
def test_a_name_has_only_the_script_module_actor_or_served_model(command, name):
    assert " ".join(program_of(masked_words(shlex.split(command)))).strip() == name


@pytest.mark.parametrize(("command", "shown"), COMMANDS.items())
def test_a_command_lines_secrets_are_masked(command, shown):
    assert " ".join(masked_words(shlex.split(command))) == shown


def test_the_rest_of_a_command_line_is_kept():
    words = (
        "ray::Token::run",
        "hf_download_all_the_checkpoints.py",
        "--max-tokens",
        "9",
        "--tokenizer=a",
        "--token-strategy=b",
        "--no-auth",
        "-v",
    )
    assert masked_words(words) == words
    assert masked_words(()) == ()


@pytest.mark.parametrize(
    ("script", "container", "title"),
    [("train.py", "lab", "train.py in lab"), ("", "lab", "python3 in lab"), ("train.py", None, "train.py")],
)
def test_a_title_ends_with_the_container_and_leaves_the_name_alone(script, container, title):
    process = new_process("python3")
    process.details = Details(program=Program(script))
    process.placement = Placement(container_name=container)
    assert process.placed_title() == title
    assert process.name == "python3"


def test_only_literals_are_masked_in_source_text():
    assert masked_source("load(name, token='SECRET').cuda()") == "load(name, token=***).cuda()"
    assert masked_source("token = model(cache[key])") == "token = model(cache[key])"


@pytest.mark.parametrize(
    ("line", "literal"),
    [
        ("token: str | None = {}", '"SECRET"'),
        ("login(key={})", "b'SECRET'"),
        ("password = {}", '"""SECRET"""'),
        ("password = {}; x = 'kept'", r'"a\"SECRET"'),
        ("os.environ.get('HF_TOKEN', {})", "'SECRET'"),
    ],
)
def test_a_secret_is_masked_however_python_spells_it(line, literal):
    assert masked_source(line.format(literal)) == line.format("***")


def test_literals_that_are_only_near_such_a_name_are_kept():
    for line in ("split(x, ('query', 'key', 'value'))", "if key == 'image': x = 'a'", "os.getenv('DEVICE', 'cuda')"):
        assert masked_source(line) == line
