import pytest


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("m --callers 0", "--callers: expected a whole number from 1 to 1,024"),
        ("m --callers 1,,4", "or several with commas"),
        ("m --callers 2000", 'got "2000"'),
        ("m --seconds nan", "--seconds: expected a number above 0"),
        ("m --seconds inf", "--seconds: expected a number above 0"),
        ("m --warmup -1", "--warmup: expected a number from 0"),
        ("m --rate 0", "--rate: expected a number above 0"),
        ("m --rate 1,000", "commas only between numbers"),
        ("m --rate 5 --callers 1,2", "give one number"),
        ("m --chart out.gif", "ends in .svg or .png"),
        ("m --chart absent/out.svg", "in a writable folder"),
        ("m --shape ids=1,many", "such as input_ids=1,128"),
        ("m a.npy --shape ids=1,2", "files keep their shapes"),
        ("m a.npy --dtype flot32", 'did you mean "float32"'),
        ("m a --raw --dtype float32", "takes no --dtype"),
        ("m --dtype float32", "--dtype is for files"),
        ("m --raw", "--raw is for files"),
        ("m a data=b --raw", "leave out data="),
        ("m x=a x=b", "expected each input once"),
        ("m --direct --no-direct", "contradict"),
        ("m --address http://localhost", "expected HOST:PORT"),
        ("m --key-file absent.json", "a file that can be read"),
        ("m --workers 2", "--workers is for trying settings on an archive"),
        ("absent.mar --p99 5", "there is no archive absent.mar"),
        ("m.mar", "such as --p99 50"),
        ("m.mar --p99 5 --version 2", "it takes no --version"),
        ("m.mar --p99 5 --time-limit 2", "too short for --seconds"),
    ],
)
def test_bad_flags_are_refused_before_any_call(command, tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.mar").touch()
    result = command(*words.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


def test_a_damaged_archive_is_named(command, tmp_path):
    (tmp_path / "m.mar").write_text("no zip")
    result = command(tmp_path / "m.mar", "--p99", 5)
    assert result.exit_code == 1
    assert "m.mar: not a whole model archive" in result.stderr
