import pytest

from traindbg.store.masking import is_secret_file, mask_command, mask_text

HF = "hf_" + "aB3" * 12


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("--token s3 --lr 1", "--token *** --lr 1"),
        ("--api-key=s3 --apiKey s3 --WANDB_API_KEY s3", "--api-key=*** --apiKey *** --WANDB_API_KEY ***"),
        ("hf_token=s3 +db.password=s3", "hf_token=*** +db.password=***"),
        ("--use_auth_token --lr 1", "--use_auth_token --lr 1"),
        ("--db postgres://me:p@ss@host/db", "--db postgres://***@host/db"),
        ("https://host/x?a=1&access_token=s3&b=2", "https://host/x?a=1&access_token=***&b=2"),
        ('--config {"password":"s3","lr":1}', '--config {"password":"***","lr":1}'),
        (f"--name {HF}", "--name ***"),
    ],
)
def test_a_command_loses_its_secrets(typed, stored):
    assert mask_command(typed.split()) == stored.split()


def test_what_only_looks_secret_stays():
    words = (
        "--max-tokens 512 --tokenizer gpt2 --pad_token <pad> --label-key y --token-file t.txt --author me "
        "--keyword x --passes 2 --token_dropout=0.1 https://host/a@b s3://bucket/key"
    ).split()
    assert mask_command(words) == words


@pytest.mark.parametrize(
    "line",
    [
        'API_KEY = "s3cr3t"',
        "self.password: str = 's3cr3t'",
        'login(user="me", token="s3cr3t")',
        '{"client_secret": "s3cr3t"}',
        'os.environ["HF_TOKEN"] = "s3cr3t"',
        'os.getenv("HF_TOKEN", "s3cr3t")',
        'parser.add_argument(\n    "--token",\n    type=str,\n    default="s3cr3t",\n)',
        'wandb.login(key="s3cr3t0123456789abcdef0123")',
        '{"Authorization": f"Bearer s3cr3t0123"}',
        "# python train.py --token s3cr3t",
        'os.system("HF_TOKEN=s3cr3t ./upload.sh")',
        'PEM = """-----BEGIN RSA PRIVATE KEY-----\ns3cr3t\n-----END RSA PRIVATE KEY-----"""',
    ],
)
def test_source_loses_its_secrets_and_keeps_its_lines(line):
    masked = mask_text(line, is_python=True)
    assert "s3cr3t" not in masked and "***" in masked
    assert masked.count("\n") == line.count("\n")


def test_ordinary_source_stays():
    text = 'token = args.token\nf(pad_token="<pad>", token=token, key="label")\nif token == "<eos>": f(token="")\n'
    assert mask_text(text, is_python=True) == text


def test_long_lines_take_no_backtracking():
    for piece in ("token", "://", 'token="', "eyJ", "--token", '"token", default'):
        assert mask_text(piece * 20_000)


def test_files_of_secrets():
    names = [".env", "a/.env.local", "prod.env", "id_rsa", "my_secrets.py", "env.py", "id_maps.py", "tokens.py"]
    assert list(map(is_secret_file, names)) == [True] * 5 + [False] * 3
