import json
import shlex
from urllib.parse import quote

import pytest
import yaml

from swiftguard.core import Command
from swiftguard.store.runs import read_run
from swiftguard.store.secrets import Secrets
from tests.fakes.machine import Card

SECRETS = ("made-up-variable", "made-up-flag", "made-up-prefix", "made-up-login", "made-up-config")


@pytest.mark.parametrize("fault", [None, "error"])
@pytest.mark.slow
def test_no_secret_is_stored_or_said(machine, fault):
    machine.install(Card(2200))
    machine.workload(fault=fault, fault_step=5)
    machine.write("sft.yaml", "model: m\nper_device_train_batch_size: 2\nswanlab_token: made-up-config\n")
    result = machine.guard(
        "--no-rehearse WANDB_API_KEY=made-up-prefix swift sft sft.yaml --hub_token made-up-flag "
        "--dataset https://me:made-up-login@example.invalid/rows",
        env={"HF_TOKEN": "made-up-variable"},
    )
    assert result.returncode == (3 if fault else 0), result.stderr
    assert machine.events("launch")[-1]["flags"]["hub_token"] == "made-up-flag"
    texts = {str(path): path.read_text() for path in (machine.folder / ".swiftguard").rglob("*") if path.is_file()}
    texts["said"] = "\n".join(line for line in result.stderr.splitlines() if line.startswith(("swiftguard:", "  ")))
    assert [(name, secret) for name, text in texts.items() for secret in SECRETS if secret in text] == []


def test_tokens_of_a_vocabulary_are_not_secrets():
    command = Command(
        ("swift", "--eos_token", "<|im_end|>", "--max_new_tokens", "512000"), {"IMAGE_MAX_TOKEN_NUM": "9"}
    )
    assert Secrets(command, {}).strip(command) == (command, [])


X = "madeup0Value"
ISSUED = "hf_" + "madeUpLetters" * 3


def stripped(*words, env=None, environ=None):
    command = Command(("swift", *words), env or {})
    kept, omitted = Secrets(command, environ or {}).strip(command)
    return list(kept.argv[1:]), kept.env, omitted


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "HF_TOKEN_WRITE", "HF_TOKEN2", "JUPYTER_TOKEN", "NGROK_AUTHTOKEN", "GITHUB_PAT", "DB_PASS"),
        *("AZURE_STORAGE_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "OPENAI_APIKEY", "PGPASSWORD", "SSHPASS"),
        *("MYSQL_PWD", "REDIS_AUTH", "SENTRY_DSN", "SLACK_WEBHOOK_URL", "AZURE_STORAGE_CONNECTION_STRING"),
        *("OSS_SK", "OSS_AK", "OSS_SK_PROD", "VOLC_SK", "SK", "MY_AKSK", "REGISTRY_PSW"),
    ],
)
def test_a_secret_variable_is_left_out_named_and_masked(name):
    assert stripped("sft", env={name: X, "A": "1"}) == (["sft"], {"A": "1"}, [name])
    assert stripped(f"{name}={X}", "sft") == (["sft"], {}, [name])
    assert Secrets(Command(("swift",)), {name: X}).hide(f"refused {X}.") == "refused [secret]."


@pytest.mark.parametrize(
    ("typed", "kept", "name"),
    [
        (["--hub_token", X], [], "--hub_token"),
        (["--hub_token", f"-{X}"], [], "--hub_token"),
        ([f"--api-key={X}"], [], "--api-key"),
        (["--token", X, "train.py"], ["train.py"], "--token"),
        (["--acme_token", X], [], "--acme_token"),
        ([f"logger.apiKey={X}"], [], "logger.apiKey"),
        (["--extra", f"--api_key {X} --n 'a b'"], ["--extra", "--n 'a b'"], "--api_key"),
        (["--db", f"host=h password={X} port=1"], ["--db", "host=h port=1"], "password in --db"),
        (["--kwargs", f"{{token: {X}, a: 1}}"], ["--kwargs", '{"a": 1}'], "token in --kwargs"),
        (["--judges", f'[{{"api_key": "{X}"}}]'], ["--judges", "[{}]"], "api_key in --judges"),
        (["--notify", f"https://chat.invalid/api/webhooks/12345678/{X}"], [], "--notify"),
        (["--notify", f"https://bots.invalid/bot123:{X}/sendMessage?chat=1"], [], "--notify"),
        (["--notify", f"http://push.invalid/with/key/{X}9x8y7z"], [], "--notify"),
        (["--dataset", f"https://h.invalid/t/{ISSUED}/rows"], [], "--dataset"),
        (["--bot", f"123456789:AA{X * 3}"], [], "--bot"),
        (["--hf_token_write", X], [], "--hf_token_write"),
        (["--login", ISSUED], [], "--login"),
        (["--header", f"Authorization: Basic {X}"], [], "Authorization in --header"),
        (["--args", f"a=1,password={X},b=2"], ["--args", "a=1,b=2"], "password in --args"),
        (
            ["--kwargs", f'{{"headers": {{"Authorization": "Bearer {X}"}}, "n": 1}}'],
            ["--kwargs", '{"headers": {}, "n": 1}'],
            "Authorization in --kwargs",
        ),
        (["--kwargs", f"{{'token': '{X}', 'n': None}}"], ["--kwargs", '{"n": null}'], "token in --kwargs"),
    ],
)
def test_a_secret_among_the_words_is_left_out_named_and_masked(typed, kept, name):
    assert stripped("sft", *typed, "--seed", "1") == (["sft", *kept, "--seed", "1"], {}, [name])
    assert "madeup" not in Secrets(Command(("swift",)), {}).hide(" ".join(typed)).lower()


@pytest.mark.parametrize(
    ("typed", "kept", "part"),
    [
        (f"https://me:{X}@h.invalid/a@v1.2", "https://h.invalid/a@v1.2", "login"),
        (f"https://me:a/{X}@h.invalid/a", "https://h.invalid/a", "login"),
        (f"https://me:12/{X}@h.invalid/a", "https://h.invalid/a", "login"),
        (f"https://me:a@b/{X}@h.invalid:81", "https://h.invalid:81", "login"),
        (f"redis://:a@{X}@cache:6379/0", "redis://cache:6379/0", "login"),
        (f"https://{X}@h.invalid/a", "https://h.invalid/a", "login"),
        (f"https://h.invalid/a?v=1&X-Amz-Signature={X}#500", "https://h.invalid/a?v=1#500", "X-Amz-Signature"),
        (f"https://h.invalid/a?Signature={X}%3D&Expires=9", "https://h.invalid/a?Expires=9", "Signature"),
        (f"sqlserver://h.invalid;user=me;password={X}", "sqlserver://h.invalid;user=me", "password"),
        (f"https://h.invalid/a?sig={X}", "https://h.invalid/a", "sig"),
        (f"https://h.invalid/a?access_token={X}", "https://h.invalid/a", "access_token"),
    ],
)
def test_a_url_loses_only_what_grants_access(typed, kept, part):
    assert stripped("--dataset", "a", typed) == (["--dataset", "a", kept], {}, [f"{part} in --dataset"])
    assert stripped(env={"PROXY": typed}) == ([], {"PROXY": kept}, [f"{part} in PROXY"])
    assert Secrets(Command(("swift",)), {}).hide(f"GET ['{typed}'] failed") == f"GET ['{kept}'] failed"


@pytest.mark.parametrize(
    "typed",
    [
        ("--system", "Predict the next token: answer with one word"),
        ("--system", "Reply with the token: YESS"),
        ("--system", "password=hunter2 is a weak choice, say so"),
        ("--system", "Bearer bonds are your subject"),
        ("--dataset", "data/sk-wikipedia-2024-cleaned.jsonl", "sk-wikipedia-2024-cleaned"),
        ("--dataset", "home/ubuntu/rows.jsonl", "--user", "ubuntu"),
        ("--dataset", "hf://datasets/me/rows@v1.2/a", "http://localhost:80/a@2x.png", "abfs://rows@store.invalid/a"),
        ("--dataset", "https://h.invalid/a?key=text&&split=train"),
        ("--dataset", "https://h.invalid/file/d/1aB2cD3eF4gH5iJ6kL/view", "s3://b/key/part1of2-rows-2024.jsonl"),
        ("SK_MODEL=Qwen2.5-7B", "--lang", "sk", "--weight_sk", "0.5"),
        ("--response_token", "x", "--trigger_token", "<|go|>", "--pad_token_id", "151643", "--use_auth_token", "true"),
        ("--initializer_token", "photograph", "--template", "{question} token: {answer}", "--extra", "--n  'a b'"),
        ("--prompt_key", "instruction", "--key", "messages", "--pass_at_k", "8", "--token_weights", "uniform_2"),
        ("--hub_token_file", "token.txt", "--tokenizer", "Qwen2.5-7B-Instruct", "--use_auth_token", "--seed", "1"),
        ("--model_kwargs", '{"eos_token":"</s>",  "token": "<image>"}'),
    ],
)
def test_what_is_no_secret_stays_exactly_as_typed(typed):
    env = {"TOKENIZERS_PARALLELISM": "no", "TOKEN_BUDGET": "4096", "HF_TOKEN_PATH": "t.txt", "TEXT_KEY": "content"}
    assert stripped(*typed, env=env, environ={"JUPYTER_TOKEN": "ubuntu"}) == (list(typed), env, [])


def test_a_secret_of_the_environment_is_known_under_another_name():
    key = "0a1b2c3d" * 5
    assert stripped("--tracker", key, environ={"WANDB_API_KEY": key}) == ([], {}, ["--tracker"])


def test_a_flag_that_loses_its_only_value_is_named_too():
    assert stripped("--env", "DB_PASS=1234", "--seed", "1") == (["--seed", "1"], {}, ["DB_PASS", "--env"])


def test_a_proxy_with_no_scheme_loses_its_login():
    assert stripped(env={"http_proxy": f"me:{X}@h:3128"}) == ([], {"http_proxy": "h:3128"}, ["login in http_proxy"])


def test_a_weak_secret_is_masked_but_not_in_a_path():
    hide = Secrets(Command(("swift",)), {"JUPYTER_TOKEN": "ubuntu"}).hide
    assert hide("sent ubuntu from /home/ubuntu/rows") == "sent [secret] from /home/ubuntu/rows"


def test_the_copy_of_a_config_loses_its_secret_keys_and_nothing_else():
    harmless = "system:   'Predict the next token: answer with one word'  # as typed\n"
    files = {"/a.yaml": f"{harmless}hub_token: {X}\nENV: {{HF_TOKEN: {X}, A: 1}}\n", "/b.yaml": harmless}
    command = Command(("swift",), files=files)
    kept, omitted = Secrets(command, {}).strip(command)
    assert yaml.safe_load(kept.files["/a.yaml"]) == {**yaml.safe_load(harmless), "ENV": {"A": 1}}
    assert (kept.files["/b.yaml"], omitted) == (harmless, ["hub_token", "HF_TOKEN"])


def test_a_secret_in_a_config_is_masked_wherever_it_is_printed(tmp_path):
    (tmp_path / "c.yaml").write_text(f"ENV: {{HF_TOKEN: {X}}}")
    assert Secrets(Command(("swift", "c.yaml"), cwd=str(tmp_path)), {}).hide(f"bad: {X}") == "bad: [secret]"


def test_the_recipe_the_journal_and_the_line_to_copy_are_exact(machine):
    machine.install(Card(2200))
    words = ["--system", "Reply with the token: YESS", "--dataset", "home/ubuntu/rows.jsonl"]
    line = "--no-rehearse --recipe r.yaml swift sft --model m --per_device_train_batch_size 2"
    result = machine.guard(line, *words, env={"JUPYTER_TOKEN": "ubuntu"})
    assert shlex.join(words) in result.stderr
    assert shlex.join(words) in shlex.join(machine.recipe()["command"])
    assert list(read_run(next(machine.folder.glob(".swiftguard/runs/*"))).job.command.argv[-4:]) == words


@pytest.mark.parametrize("password", ["it's\\madeup0", "a\"b'madeup0", "p\xe4ss madeup0", "madeup0\tmadeup1"])
@pytest.mark.parametrize(
    "spell", [repr, json.dumps, shlex.quote, quote, lambda text: json.dumps(shlex.quote(text)), lambda t: repr(t + '"')]
)
def test_a_secret_is_masked_however_it_is_escaped(password, spell):
    hide = Secrets(Command(("swift", "--db_password", password)), {}).hide
    assert "madeup" not in hide(f"sent {spell(password)} twice")


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        (r"""{"password": "it's\"a\\b", "n": "1"}""", """{"password": "[secret]", "n": "1"}"""),
        (r"""{\"password\": \"it's\", \"n\": 1}""", r"""{\"password\": \"[secret]\", \"n\": 1}"""),
    ],
)
def test_an_unknown_password_is_masked_up_to_its_closing_quote(line, masked):
    assert Secrets(Command(("swift",)), {}).hide(line) == masked
