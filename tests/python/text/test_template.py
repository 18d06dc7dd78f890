"""A chat template is a stranger's program. It runs in a sandbox, in a process with limits."""

import multiprocessing
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trine._text import template as templates
from trine._text.template import render

ECHO = "{{ messages[0].content }}"
FOR_EVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = """
{% set ns = namespace(text="x") %}
{% for _ in range(64) %}{% set ns.text = ns.text ~ ns.text %}{% endfor %}
"""


def echo(content):
    return render(ECHO, {"messages": [{"content": content}]})


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{{ '{0.__globals__[sys]}'.format(raise_exception) }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "no attribute 'clear'"),
        ("{{ namespace(__html__=1) }}", "underscore"),
        ("{% set ns = namespace() %}{% set ns._x = 1 %}", "underscore"),
        ("{% include 'config.json' %}", "no loader"),
        (FOR_EVER, "limit of 2 seconds"),
        ("{{ 9 ** (9 ** 9) }}", "limit of 2 seconds"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 9999, "recursion"),
        ("{{ 'x' | center(10 ** 10) }}", "more memory than the limit"),
        (DOUBLING, "past the limit of 2 seconds|more memory than the limit"),
        ("{{ 'x' * 2 ** 21 }}", "wrote 2097152 characters, past the limit"),
        ("", "wrote nothing"),
    ],
    ids=lambda value: value[:24],
)
def test_a_hostile_template_ends_in_an_error(template, cause):
    with pytest.raises(ValueError, match=f"the chat template failed: .*({cause})"):
        render(template, {"messages": [{"content": "Hello"}]})
    assert echo("Hello") == "Hello"


def test_a_template_sees_only_the_data_of_its_messages():
    assert render(ECHO, {"messages": [types.MappingProxyType({"content": np.int64(7)})]}) == "7"
    with pytest.raises(TypeError, match="only what JSON can, got ThreadPoolExecutor"):
        echo(ThreadPoolExecutor())


def test_a_long_chat_is_within_the_limits():
    content = "世界\r\n\u2028\0" * 500_000
    assert echo(content) == content


def test_threads_get_their_own_answers_from_a_few_workers():
    contents = list(map(str, range(200)))
    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(echo, contents)) == contents
    assert len(templates._idle) <= 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_worker_alone():
    echo("Hello")
    worker = templates._idle[-1]

    def work():
        assert echo("child") == "child"
        assert worker not in templates._idle

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert echo("parent") == "parent"
    assert templates._idle[-1] is worker


def test_a_worker_that_was_killed_is_replaced():
    echo("Hello")
    templates._idle[-1].process.kill()
    templates._idle[-1].process.wait()
    assert echo("Hello") == "Hello"
