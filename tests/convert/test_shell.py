"""The script reader, against Bash itself where Bash can be the judge."""

import shutil
import subprocess
from pathlib import Path

import pytest

from rlhf.convert.shell.reader import Reader
from rlhf.convert.shell.words import why_unknown
from rlhf.errors import InputError

ENVIRONMENT = {"HOME": "/home/me", "GIVEN": "a b", "EMPTY": ""}
ARGUMENTS = ["first", "k=two words"]
DAPO = Path(__file__).with_name("dapo.sh").read_text()
SCRIPTS = [
    "n=1 # one\np=$HOME/b/$n/d\nshow a=$p/$n.x \\\n  'b=$n #' \"c=$n\"'q' d=\\$n e#f",
    'show ${NO:-x} ${EMPTY:-y} "${EMPTY-z}" ${NO:-"$HOME/a b"} "${NO:-"${GIVEN}/c"}" ${NO:-p q}',
    ': "${A:=4}"; show $A ${A:+set} ${NO:+set} ${EMPTY:+set} $GIVEN "$GIVEN" $EMPTY "$EMPTY"',
    "a=3; b=$((a * (1 + $a))); show $b $(( ${b} / 5 )) $((-7 / 2)) $((-7 % 2)) $((2 ** 10))",
    'a=(x "y z" # no\n $GIVEN); a+=(w); e=(); show "${a[@]}" ${a[1]} "${a[*]}" "${e[@]}" $a',
    's="a=1 b=2"; s+=" c=3"; show $s l=[\'a\',"b"] "m=[\\"a\\"]" "n\\t" "a\\\nb"',
    'x=$1; shift; show $x "$@" $@ $# ${2:-none}',
    'if [ "$NO" = a ]; then x=1; elif [[ -z $EMPTY && $HOME == /h* ]]; then x=2; else x=3; fi\n'
    '[ 3 -gt 4 ] || y=4; ! true && y=5; test -n "$GIVEN" && z=6; show $x $y $z',
    "case $1 in\n a|b) x=1;;\n f*) x=2 ;;\n *) exit 1\nesac\nshow $x",
    "x=1; (x=2); x=3 true; { y=$x; }; export z=$y w=2; unset w; show $x $z ${w:-gone}",
    ": <<'END'\nshow it's not\nEND\nf() { show $1; }\nf real 2>&1 >&1 | cat",
    "set --\nwhile [ $# -gt 0 ]; do x=2; done; show ${x:-1}; exit; show late",
    DAPO.replace("$(date +%s)", "0")
    .replace("ray job", "show")
    .replace('"$PWD"', ".")
    .replace('tee "$label.log"', "cat"),
]


def shown(script):
    commands = Reader(script, ENVIRONMENT, ARGUMENTS).commands
    return [word for _, words in commands if words[0] == "show" for word in words[1:]]


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_words_are_those_that_bash_gives(script, tmp_path):
    program = "show() { printf '%s\\0' \"$@\"; }\n" + script
    bash = subprocess.run(
        [shutil.which("bash"), "--norc", "-c", program, "script", *ARGUMENTS],
        env=ENVIRONMENT,
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    )
    assert shown(script) == bash.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("x=$(nproc | tr -d ')'); show a=$((x * 2))", "$(nproc"),
        ("show a=`nproc`", "`nproc`"),
        ("show a=$NO/b", "$NO is not set"),
        ("show ${NO:?needed}", "$NO is not set"),
        ("show ${HOME##*/}", "${HOME##*/}"),
        ("show $((1 < 2 ? 3 : 4))", "arithmetic"),
        ("x=1\nif [ -d /data ]; then x=2; fi; show ${x:-3}", "line 2"),
        ("x=1; grep -q a b && x=2; show $x", "condition"),
        ("case $(uname) in L*) x=1;; esac; show $x", "condition"),
        ("for x in 1 2; do show $x; done", "loop"),
        ("x=1; read -r x; show $x", "may set $x"),
        ("x=1; ((x += 1)); show $x", "may set $x"),
        ("x=(1 2); x[1]=3; show ${x[1]}", "x[1]"),
        ("x=1; f() { x=2; f; }; f; show $x", "function f"),
    ],
)
def test_what_only_a_run_could_tell_is_never_guessed(script, why):
    (word,) = shown(script)
    assert why in why_unknown(word)


@pytest.mark.parametrize("script", ["x=1\nshow 'a", "x=1\nif true; then x=2", "\nshow a )"])
def test_a_broken_script_is_refused_with_its_line(script):
    with pytest.raises(InputError, match="line 2"):
        shown(script)
