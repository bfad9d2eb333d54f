"""`doran kan`, and the numeric tables that it reads."""

import csv
import io
import json

import jax.numpy as jnp
import numpy as np
import pyarrow.parquet
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from doran_jax import UserError, kan
from doran_jax.data import numbers


def save(path, names, values):
    np.savetxt(path, values, delimiter=",", header=names, comments="")
    return path


def read_numbers(path, names=("a", "b")):
    return np.column_stack(list(numbers.read_cells(path, names[:1]).columns(names, (), None).values()))


def fit(data, *flags):
    tiny.doran("kan", "fit", "--data", data, "--target", "y", "--workdir", data.parent / "run", *flags)
    return results(data.parent / "run")


def predict(data, capsys, *flags, delimiter=","):
    """The printed rows, and the warnings."""
    capsys.readouterr()
    tiny.doran("kan", "predict", "--run", data.parent / "run", "--data", data, *flags)
    printed = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(printed.out), delimiter=delimiter)), printed.err


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_fit_is_accurate_on_exact_data_and_predicts_again(tmp_path, capsys):
    x = np.random.default_rng(0).uniform(-1, 1, (1500, 2))
    table = np.column_stack([x * [1000, 0.01] + [5000, -3], np.exp(np.sin(np.pi * x[:, 0]) + x[:, 1] ** 2)])
    train, test = save(tmp_path / "a.csv", "x,y,f", table[:1000]), save(tmp_path / "b.csv", "F,Y,X", table[1000:, ::-1])
    tiny.doran("kan", "fit", "--data", train, "--target", "f", "--eval", test, "--workdir", tmp_path / "run")
    rmse = np.sqrt(np.mean([(float(row["prediction"]) - float(row["F"])) ** 2 for row in predict(test, capsys)[0]]))
    assert rmse == pytest.approx(results(tmp_path / "run")["rmse"]) and rmse < 1e-4
    assert jnp.zeros(1).dtype == jnp.float32, "Float64 must stay inside the KAN's own calls."


@pytest.mark.parametrize("signal", [1, 0])
def test_fit_does_not_overfit_noise(signal):
    draw = np.random.default_rng(1)
    x = draw.uniform(0, 1, (1200, 6))
    y = signal * (10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]) + draw.normal(
        size=1200
    )
    found = kan.fit(x[:200], y[:200], (x[200:], y[200:])).results
    assert found["rmse"] < (0.65 if signal else 1.03) * found["linear_rmse"]


def test_irrelevant_columns_are_ignored_and_a_pure_interaction_is_found():
    draw = np.random.default_rng(2)
    x = draw.uniform(-1, 1, (1000, 50))
    y = np.sin(3 * x[:, 7]) + 2 * x[:, 20] * x[:, 41] + 0.1 * draw.normal(size=1000)
    trained = kan.fit(x, y)
    assert [column.name for column in trained.model.used] == ["7", "20", "41"]
    assert trained.results["rmse"] < 0.12


@pytest.mark.parametrize(
    ("columns", "function"),
    [(20, lambda x: np.cos(np.pi * x[:, :2]).prod(1)), (3, lambda x: x.prod(1))],
    ids=["waves", "triple"],
)
def test_inputs_that_have_no_effect_alone_are_found(columns, function):
    draw = np.random.default_rng(8)
    x = draw.uniform(-1, 1, (600, columns))
    assert kan.fit(x, function(x) + 0.02 * draw.normal(size=600)).results["rmse"] < 0.03


def test_an_input_with_a_long_tail_is_resolved_where_most_rows_lie():
    draw = np.random.default_rng(9)
    x = draw.lognormal(0, 2, 400)
    model = kan.fit(x, np.log(x + 0.3) + 0.05 * draw.normal(size=400)).model
    assert model([0.2, 1, 3, 20]) == pytest.approx(np.log([0.5, 1.3, 3.3, 20.3]), abs=0.05)


def test_a_dozen_exact_rows_are_enough_for_a_curve():
    x, between = np.linspace(0, 6, 14), np.linspace(0.2, 5.8, 30)
    assert kan.fit(x, np.sin(x), (between, np.sin(between))).results["rmse"] < 0.01


def test_few_rows_of_many_inputs_are_not_overfitted():
    draw = np.random.default_rng(1)
    x = draw.normal(size=(1060, 10))
    y = x[:, 0] + draw.normal(size=1060)
    found = kan.fit(x[:60], y[:60], (x[60:], y[60:])).results
    assert found["rmse"] < found["linear_rmse"]


def test_many_weak_inputs_are_kept_as_well_as_a_linear_model_keeps_them():
    draw = np.random.default_rng(3)
    x = draw.normal(size=(3000, 30))
    y = x @ draw.choice([-0.12, 0.12], 30) + draw.normal(size=3000)
    found = kan.fit(x[:300], y[:300], (x[300:], y[300:])).results
    assert found["rmse"] < 1.02 * found["linear_rmse"]


def test_equal_rows_stay_on_one_side_and_are_no_extra_evidence():
    draw = np.random.default_rng(4)
    x = draw.uniform(-1, 1, (2120, 3))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.1 * draw.normal(size=2120)
    once, thrice = kan.fit(x[:120], y[:120]), kan.fit(np.tile(x[:120], (3, 1)), np.tile(y[:120], 3))
    assert thrice.results["held_out_rows"] == 72 and thrice.results["held_out_rows_in_training"] == 0
    assert thrice.results["rmse"] == pytest.approx(once.results["rmse"], rel=0.01)
    assert np.std(thrice.model(x[120:]) - y[120:]) == pytest.approx(thrice.results["rmse"], rel=0.4)


def test_overlap_with_the_users_held_out_rows_is_counted(tmp_path, capsys):
    table = np.column_stack([np.arange(30), 3 * np.arange(30)])
    found = fit(save(tmp_path / "a.csv", "x,y", table[:24]), "--eval", save(tmp_path / "b.csv", "x,y", table[20:]))
    assert found["held_out_rows_in_training"] == 4 and "4 rows of" in capsys.readouterr().err


def test_an_ordinary_table_is_fitted_and_each_column_accounted_for(tmp_path, capsys):
    draw = np.random.default_rng(5)
    lines = ["Plot ID;Owner;Soil;Rain;Luck;Farm;y"]
    for row in range(300):
        soil, rain = draw.choice([0, 1, 2, 2]), draw.uniform(0, 2)
        y = [0, 5, 2][soil] + (rain**2 if row % 10 else -1) + 0.05 * draw.normal()
        cells = [row, f"Zoë {row}", ["clay", "loam", "sand"][soil], rain if row % 10 else "NA", draw.normal(), "Ash"]
        lines.append(";".join(map(str, [*cells, "" if row == 7 else y])).replace(".", ","))
    (data := tmp_path / "a.csv").write_text("\n".join(lines), "cp1252")
    assert "--encoding" in tiny.refusal("kan", "fit", "--data", data, "--target", "y", "--workdir", tmp_path / "run")

    found = fit(data, "--encoding", "cp1252")
    assert found["rmse"] < 0.07 and found["rows_without_target"] == 1
    uses = ["identifier", "identifier", "category of 3", "missing cells", "no effect", "same in every row"]
    printed = capsys.readouterr().out
    for use, (name, column) in zip(uses, found["columns"].items(), strict=True):
        assert use in column["use"] and f"{name}: {column['use']}" in printed
    assert (tmp_path / "run/fit.png").read_bytes().startswith(b"\x89PNG")

    (new := tmp_path / "b.csv").write_text('Note;RAIN;soil\n"a;b";1,5;loam\n007;;sand\nc;1;peat\n')
    rows, warnings = predict(new, capsys, delimiter=";")
    predicted = [float(row.pop("prediction").replace(",", ".")) for row in rows]
    assert predicted == pytest.approx([7.25, 1, 3], abs=0.1)
    assert rows[0] == {"Note": "a;b", "RAIN": "1,5", "soil": "loam"} and rows[1]["Note"] == "007"
    assert "1 rows have a soil that is missing or new" in warnings


def test_predict_gives_a_line_for_each_row_and_follows_a_trend_beyond_the_data(tmp_path, capsys):
    fit(save(tmp_path / "a.csv", "x,y", np.column_stack([np.arange(20), 3 * np.arange(20) + 1])))
    (tmp_path / "b.csv").write_text('x\n2\n""\n100\n')
    rows, warnings = predict(tmp_path / "b.csv", capsys)
    assert [row["prediction"] and round(float(row["prediction"]), 6) for row in rows] == [7, "", 301]
    assert "1 rows have no prediction" in warnings


@pytest.mark.parametrize("optimizer", ["lm", "gd"])
def test_text_that_is_left_out_is_not_needed_again(optimizer):
    draw = np.random.default_rng(7)
    x = {f"x{index}": draw.normal(size=60) for index in range(8)}
    y = sum(x.values()) / 3 + draw.normal(size=60)
    table = {"farm": ["Ash"] * 60, **x, "name": [f"n{row}" for row in range(60)]}
    model = kan.fit(table, y, None, kan.Architecture(4), kan.Training(optimizer, steps=2)).model
    assert model.used and (model(x) == model(table)).all()


def test_a_table_with_no_signal_predicts_its_mean(tmp_path, capsys):
    half = np.random.default_rng(6).normal(size=(20, 2))
    table = np.vstack([half, half * [-1, 1]])  # With no correlation, even by chance.
    fit(data := save(tmp_path / "a.csv", "x,y", table), "--eval", data)
    assert [float(row["prediction"]) for row in predict(data, capsys)[0]] == pytest.approx([table[:, 1].mean()] * 40)


def test_a_key_that_appears_late_is_a_column(tmp_path):
    rows = [{"x": x, "y": x} for x in range(15)] + [{"x": x % 5, "z": x, "y": x % 5 + x} for x in range(1, 30)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "missing cells" in fit(tmp_path / "a.jsonl")["columns"]["z"]["use"]


def test_flags_settle_what_a_file_leaves_open(tmp_path):
    lines = [f"{row % 3}\t1.{row:03}\t{[0, 900, 40][row % 3] + 1000 + row}" for row in range(40)]
    (tmp_path / "a.tsv").write_text("\n".join(["site\tx\ty", *lines]))
    found = fit(tmp_path / "a.tsv", "--decimal", ",", "--categories", "site")
    assert "category of 3" in found["columns"]["site"]["use"]
    assert kan.Model.load(tmp_path / "run")({"site": ["1"], "x": [1005]}) == pytest.approx(1905)


def test_a_table_that_is_too_large_is_refused_before_its_rows_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(numbers, "MOST_CELLS", 5000)
    (tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 100 + "a,broken,row\n" + "1,2\n" * 2500)
    pyarrow.parquet.write_table(pyarrow.table({"a": [1] * 2501, "b": [2] * 2501}), tmp_path / "t.parquet")
    (tmp_path / "t.json").write_text(json.dumps([{"a": 1, "b": 2}] * 2501))
    for name in ("t.csv", "t.parquet", "t.json"):
        with pytest.raises(UserError, match="over the limit of 5,000 cells"):
            read_numbers(tmp_path / name)


def test_the_papers_optimizers_report_their_prediction_and_repeated_rows(tmp_path):
    table = np.random.default_rng(0).uniform(1, 9, (12, 3))
    data = save(tmp_path / "a.csv", "x,y,f", np.vstack([table, table[4]]))
    command = ["kan", "fit", "--data", data, "--eval", data, "--target", "f", "--optimizer", "sgd", "--size", 3]
    tiny.doran(*command, "--steps", 30, "--workdir", tmp_path / "run")
    found = results(tmp_path / "run")
    assert found["near_duplicate_examples"] == [[f"{data}, line 6", f"{data}, line 14"]]
    assert found["numerically_singular"] and found["step_size"] == pytest.approx(1 / (4 * found["sigma_max"]))
    assert "stopped being finite" in tiny.refusal(*command, "--step-size", 1000, "--workdir", tmp_path / "other")


def test_solve_reaches_the_heat_equations_solution(tmp_path, capsys):
    tiny.doran("kan", "solve", "--problem", "heat", "--workdir", run := tmp_path / "run")
    found = results(run)
    assert found["converged"] and found["relative_l2"] < 1e-5 and found["residual"] < 1e-3
    assert (run / "solution.png").read_bytes().startswith(b"\x89PNG")
    (inside, outside), _ = predict(save(tmp_path / "a.csv", "t,x1", [[0.3, 0.2], [1.5, 0.2]]), capsys)
    assert float(inside["prediction"]) == pytest.approx(np.exp(-0.3) * np.sin(0.2 * np.pi), abs=1e-5)
    assert outside["prediction"] == ""


def test_a_solve_that_falls_short_fails_and_says_how_far_it_got(tmp_path):
    message = tiny.refusal("kan", "solve", "--problem", "fokker_planck", "--steps", 8, "--workdir", tmp_path)
    found = results(tmp_path)
    assert not found["converged"] and f"estimated error is {found['estimated_error']:.1e}" in message
    assert found["relative_l2"] > 1e-4 and found["estimated_error"] == pytest.approx(found["relative_l2"], rel=0.7)


def test_a_users_problem_in_physical_units_needs_no_solution(tmp_path):
    (tmp_path / "rod.py").write_text(
        "import numpy as np\nfrom doran_jax.kan import Problem\n"
        "def get_problem():\n"
        "    start = lambda t, x: 300 + 50 * np.sin(np.pi * x[0] / 0.02) * (t == 0)\n"
        "    return Problem(time=(0, 600), space=[(0, 0.02)], h=1e-7, boundary=start)\n"
    )
    tiny.doran("kan", "solve", "--problem", tmp_path / "rod.py", "--workdir", tmp_path / "run", "--steps", 60)
    expected = 300 + 50 * np.exp(-1e-7 * (np.pi / 0.02) ** 2 * 400)
    assert kan.Model.load(tmp_path / "run")([[400, 0.01]]) == pytest.approx(expected, abs=0.01)
    assert "relative_l2" not in results(tmp_path / "run")


@pytest.mark.parametrize("name", ["advection", "fokker_planck", "anisotropic"])
def test_each_known_solution_solves_its_equation(name):
    problem, step = kan.PROBLEMS[name], 1e-4
    points = np.random.default_rng(0).uniform(*problem.box, (5, len(problem.space) + 1))
    axes = np.eye(points.shape[1]) * step

    def u(shift):
        return problem.evaluate("solution", points + shift)

    slope = np.transpose([(u(e) - u(-e)) / (2 * step) for e in axes])
    bend = np.transpose(
        [[(u(e + f) - u(e - f) - u(f - e) + u(-e - f)) / (4 * step**2) for e in axes[1:]] for f in axes[1:]]
    )
    h, g, own_l, source = (problem.evaluate(field, points) for field in ("h", "g", "l", "source"))
    np.testing.assert_allclose(
        slope[:, 0] - (h * bend).sum((1, 2)) - (g * slope[:, 1:]).sum(1) - own_l * u(0), source, atol=1e-5
    )


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1234.5,-0.25\n2,3e2\n",
        "\ufeffMy table\r\n\r\n A ;B\r\n1234,5;-0,25\r\n;\r\n2;3E+02\r\n",
        'a,b\n"1,234.5",-.25\n2,300\n',
        "a\tb\n1.234,5\t\N{MINUS SIGN}0,25\n2\t300,000\n",
        "a;b\n1 234,5;-0,25\n+2;300\n",
        "a,b\n1234.5,-25%\n200 %,300\n",
        '"a","b"\n"1",1234.5,-0.25\n"2",2,300\n',
    ],
)
def test_numbers_as_people_save_them(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_numbers(tmp_path / "t.csv").tolist() == [[1234.5, -0.25], [2, 300]]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5), st.sampled_from(".,"))
def test_any_number_survives_either_decimal_mark(tmp_path_factory, values, mark):
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    path.write_text("a;b\n" + "".join(f"{value!r};0.5\n" for value in values).replace(".", mark))
    assert read_numbers(path)[:, 0].tolist() == values


def test_parquet_numbers_are_exact(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"a": [1.234, 0.1], "b": [7, 8]}), tmp_path / "t.parquet")
    assert read_numbers(tmp_path / "t.parquet", ["b", "a"]).tolist() == [[7, 1.234], [8, 0.1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,234;5\n", "line 2: a is '1,234', and nothing shows"),
        ("a;b\n950;5\n1.234;6\n", "line 3: a is '1.234', and nothing shows"),
        ("a;b\n0,5;1\n2;0.25\n", "mixed.*line 3: b.*line 2: a"),
        ("a\tb\n640\t3\n1.500\t4\n", "line 3: a is '1.500', and nothing shows"),
        ("a,b\n1,2\n3,<0.1\n", "line 3: b is '<0.1', which is not a number"),
        ("a,b\n1,1e999\n", "too large"),
        ("a,b\n1,5,2,5\n", "line 2: 4 cells under 2 headings"),
        ("x,y\n1,2\n", "It must have a"),
    ],
)
def test_an_unclear_table_names_its_cell(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_numbers(tmp_path / "t.csv")


def test_bad_settings_are_refused_and_leave_nothing_behind(tmp_path):
    solve = ["kan", "solve", "--problem", "heat", "--workdir", tmp_path / "run"]
    assert "past Levenberg-Marquardt's limits" in tiny.refusal(*solve, "--width", 1000)
    assert "--size must be from 4" in tiny.refusal(*solve, "--basis", "bspline", "--size", 3)
    assert "neither a file nor in heat" in tiny.refusal(*solve, "--problem", "wave")
    assert "--tolerance must be" in tiny.refusal(*solve, "--tolerance", 0)
    assert "--tolerance is for" in tiny.refusal(*solve, "--tolerance", 0.1, "--optimizer", "gd")
    assert not list(tmp_path.iterdir())
    (tmp_path / "kept").touch()
    assert "is not empty" in tiny.refusal(*solve, "--workdir", tmp_path)
