import pytest

from companion.errors import CompanionError
from companion.recipe import builtin_recipes, load_recipe
from companion.recipe.reading import as_overrides, recipe_as_yaml


@pytest.mark.parametrize("name", builtin_recipes())
def test_a_recipe_survives_being_written_out(tmp_path, name):
    recipe = load_recipe(name)
    (tmp_path / "recipe.yaml").write_text(recipe_as_yaml(recipe), encoding="utf-8")
    assert load_recipe(tmp_path / "recipe.yaml") == recipe
    assert recipe.model.dropout == 0


def test_an_override_just_works():
    recipe = load_recipe("83m", ["steps=3", "data.train=python-docs", "batch_size=2", "lr=1e-5"])
    assert (recipe.steps, recipe.epochs, recipe.data.val) == (3, None, None)
    assert recipe.micro_batch_size == 2
    assert recipe.min_lr == pytest.approx(1e-6)
    assert load_recipe("tiny", ["model.dim=512"]).model.hidden_dim is None
    assert load_recipe("tiny", ["epochs=2"]).steps is None
    assert load_recipe("83m", ["model.n_heads=12"]).model.n_kv_heads == 4
    assert load_recipe("tiny-sft", ["init_from=a/b"]).model.shape() == {}
    assert load_recipe("tiny", ["tokenizer=a/b"]).model.vocab_size is None


def test_values_are_read_as_people_type_them():
    overrides = ["data.max_tokens=2e9", "devices=0,2", "compile=true", "data.documents=none"]
    recipe = load_recipe("tiny", [*overrides, "data.train=a #1: b=007.txt", "data.val=[a, no]"])
    assert (recipe.data.max_tokens, recipe.devices, recipe.compile) == (2 * 10**9, [0, 2], True)
    assert recipe.data.documents == "none"
    assert (recipe.data.train, recipe.data.val) == (["a #1: b=007.txt"], ["a", "no"])


def test_keywords_become_overrides():
    files = ["C:\\my data, 2\\你好.txt", "[b].txt"]
    overrides = as_overrides({"data": {"train": files}, "compile": True, "micro_batch_size": None})
    recipe = load_recipe("83m", overrides)
    assert (recipe.data.train, recipe.compile, recipe.micro_batch_size) == (files, True, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stpes=3"], "Did you mean steps"),
        (["dim=3"], r"Did you mean model\.dim"),
        (["learning_rate=1"], "Did you mean lr"),
        (["data=a.txt"], r"data\.train"),
        (["steps"], "key=value"),
        (["steps=ten"], "steps should be a valid integer.*'ten'"),
        (["lr=nan"], "lr should be a finite number"),
        (["optimizer=sgd"], "'adamw' or 'muon'"),
        (["steps=3", "epochs=1"], "either steps or epochs"),
        (["batch_size=2", "micro_batch_size=4"], "micro_batch_size=4 is more than batch_size=2"),
        (["steps=5", "warmup=10"], "warmup=10 is longer"),
        (["min_lr=1"], "min_lr=1.0 is more than lr"),
        (["data.train=null"], r"data\.train is required"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(CompanionError, match=message):
        load_recipe("tiny", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_finds_data_beside_it(tmp_path, encoding):
    (tmp_path / "données.txt").touch()
    text = "data.train: données.txt\r\nmodel:\r\nsteps: 1e3\r\nlr: 3e-4\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    recipe = load_recipe(tmp_path / "mine.yaml")
    assert (recipe.data.train, recipe.steps, recipe.lr) == (
        [str(tmp_path / "données.txt")],
        1000,
        3e-4,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nsteps: 2", "line 2 sets steps again"),
        ("steps: [", "not valid YAML"),
        ("just words", "not a recipe"),
        ("steps: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(CompanionError, match=message):
        load_recipe(tmp_path / "mine.yaml")


def test_a_name_that_starts_with_a_tilde_and_names_no_user_stays_as_it_is():
    assert load_recipe("tiny", ["data.train=~$book.xlsx"]).data.train == ["~$book.xlsx"]
