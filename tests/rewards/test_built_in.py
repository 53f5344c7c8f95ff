"""What `exact`, `gsm8k` and `math` accept."""

import pytest

from rlhf.errors import InputError
from rlhf.rewards.answers import exact, gsm8k


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (" 007\n", "007", 1),
        ("7", "007", 0),
        ("0", 0, 1),
        ("7", 7.0, 1),
        ("yes", "Yes", 0),
        ("NYC", ["New York", "NYC"], 1),
    ],
)
def test_exact(completion, answer, expected):
    assert exact(completion, answer) == expected


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So she makes $1,250.00.", "3 * 4 = 12\n#### 1,250", 1),
        ("#### 18\nThat took 3 steps", "18", 1),
        ("#### 17\nor 18", "18", 0),
        ("#### Step 1\nAdd 9 and 9 to get 18", "18", 1),
        (r"\boxed{\$1{,}800} in 2 days", 1800, 1),
        (r"\boxed{10,\!000}", "10000", 1),
        (r"\boxed{1\,000}", "1000", 1),
        (r"\boxed{2^{18}}", "18", 0),
        (r"\boxed{9 \times 2 = 18 \text{ cm}^2}", "18", 1),
        ("It falls to -3", "3", 0),
        ("a loss: -$3", "-3", 1),
        ("pages 2-3", "3", 1),
        ("1/2", "2", 0),
        (r"\boxed{\frac{1}{2}}", "0.5", 1),
        ("180", "18", 0),
        ("", "0", 0),
        pytest.param("9" * 9000, "9", 0, id="endless digits"),
    ],
)
def test_gsm8k(completion, answer, expected):
    assert gsm8k(completion, answer) == expected


def test_an_answer_that_no_completion_can_match_is_refused():
    with pytest.raises(InputError, match=r"reward\.function=gsm8k"):
        exact("12", "3 * 4 = 12\n#### 12")
    with pytest.raises(InputError, match="must be one number"):
        gsm8k("12", "Paris")


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"So \boxed{0.5}.", r"\frac{1}{2}", 1),
        (r"\boxed{(x+1)^2}", r"Expand: $\boxed{x^2+2x+1}$.", 1),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}", 1),
        (r"Work.\nThe answer is $2\sqrt{2}$.", r"\sqrt{8}", 1),
        ("**Answer:** 18", "9 * 2\n#### 18", 1),
        ("18", 18, 1),
        ("The answer is 18. She sells 9 eggs.", 18, 1),
        (r"<think>\boxed{17}</think>\boxed{18}", "18", 1),
        (r"\boxed{18}, that is \boxed{18.0}", "18", 1),
        ("The answer is:\n\\[\n18\n\\]", "18", 1),
        ("**Final Answer:**\n\n$$\n18\n$$", "18", 1),
        ("The answer is 18 dollars per day.", "18", 1),
        ("The answer is 18 million.", "18", 0),
        ("The answer is 18 or nineteen", "18", 0),
        ("The answer is 18. Or maybe 17.", "18", 0),
        (r"\boxed{17}", "18", 0),
        ("17 or 18", "18", 0),
        ("17, 18", "18", 0),
        ("The answer is 17 or 18", "18", 0),
        ("The answer is 17 and 18", "18", 0),
        ("The answer is 17. No, 18", "18", 0),
        (r"\boxed{17 \text{ or } 18}", "18", 0),
        (r"\boxed{17, 18}", "18", 0),
        (r"\boxed{17} or \boxed{18}", "18", 0),
        ("I tried 16, then 17, then 18", "18", 0),
        (r"\boxed{18", "18", 0),
        ("", "18", 0),
    ],
)
def test_math_takes_one_committed_answer(completion, answer, expected):
    pytest.importorskip("math_verify")
    from rlhf.rewards.maths import math

    assert math(completion, answer)["score"] == expected
