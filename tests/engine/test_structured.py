"""Structured output: JSON schemas, regexes, GBNF, structural tags and jump-forward tokens."""

import json
import re

import pytest
from pydantic import BaseModel, Field

from tests.support.engines import greedy, load_of
from tests.support.tiny import EOS


class Address(BaseModel, extra="forbid"):
    city: str = Field(max_length=5)


class Person(BaseModel, extra="forbid"):
    age: int = Field(ge=0, le=120)
    homes: list[Address] = Field(min_length=1, max_length=2)


def samples(engine, **constraint):
    replies = engine.generate("a", {"n": 8, "sampling_seed": 0, "max_new_tokens": 900, **constraint})
    assert all(reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": EOS} for reply in replies)
    assert len({reply["text"] for reply in replies}) > 1
    return [reply["text"] for reply in replies]


def test_output_validates_against_its_json_schema(engine):
    for text in samples(engine, json_schema=json.dumps(Person.model_json_schema())):
        Person.model_validate_json(text)


def test_whitespace_in_json_is_bounded(engine):
    schema = json.dumps({"type": "array", "items": {"const": 1}, "maxItems": 1})
    reply = engine.generate("a", greedy(500, json_schema=schema, logit_bias={32: 100}))
    assert json.loads(reply["text"]) in ([], [1])


def test_output_follows_a_gbnf_grammar(engine):
    grammar = 'root ::= term ("+" term){1,3}  # a sum\nterm ::= [1-9] | "(" [a-c] ")"'
    assert all(
        re.fullmatch(r"([1-9]|\([a-c]\))(\+([1-9]|\([a-c]\))){1,3}", text) for text in samples(engine, ebnf=grammar)
    )


@pytest.mark.parametrize("trigger", ["<call=", "<|end|>"])
def test_a_structural_tag_leaves_text_free_and_constrains_what_follows_a_trigger(engine, script, trigger):
    structures = [{"begin": f"{trigger}{name}>", "schema": {"const": name}, "end": "</call>"} for name in "fg"]
    tag = json.dumps({"type": "structural_tag", "structures": structures, "triggers": [trigger]})
    wanted = f'Free <c text {trigger}g>"g"</call> more {trigger}f>"f"</call> end'
    for said in (wanted, wanted.replace('"g"', "123")):
        script.say(said)
        assert engine.generate("a", greedy(90, structural_tag=tag, skip_special_tokens=False))["text"] == wanted


@pytest.mark.parametrize("overlap", [False, True])
def test_forced_tokens_cost_no_steps_of_their_own(engine, forward_hook, request, overlap):
    if overlap:
        request.getfixturevalue("results_arrive_late")
    regex = "All is fixed up here: [xy], and again a long way: [xy] END"
    before = load_of(engine)
    reply = engine.generate("a", greedy(90, regex=regex), return_logprob=True)

    assert re.fullmatch(regex, reply["text"]) and len(reply["meta_info"]["output_token_logprobs"]) > 45
    # One step for each choice and one for EOS. Running ahead costs one more each, as a run is seen a step late.
    assert forward_hook.steps <= (6 if overlap or engine.get_server_info()["device"] != "cpu" else 3)
    grown = {name: count - before[name] for name, count in load_of(engine).items()}
    assert grown["accepted_drafts"] == grown["drafted_tokens"] > 40


def test_a_grammar_is_compiled_once(engine, monkeypatch):
    engine.generate("a", greedy(5, regex="once|only"))
    monkeypatch.setattr("headrace.grammar.compiler.compile_grammar", None)
    assert engine.generate("b", greedy(5, regex="once|only"))["text"] in ("once", "only")


def test_a_stop_id_may_end_the_output_only_where_the_grammar_may(engine):
    sampling = {"regex": "a{3,}", "temperature": 0, "stop_token_ids": [63], "logit_bias": {63: 100}}
    assert engine.generate("a", sampling)["output_ids"] == [97, 97, 97, 63]


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"regex": r"<\|end\|>x</s>"}, "<|end|>x</s>"),
        ({"json_schema": '{"const": "</s>"}'}, '"</s>"'),
        ({"ebnf": r'root ::= "\u00e9\\u00e9"'}, "é\\u00e9"),
    ],
)
def test_forced_text_that_reads_like_a_special_token_or_an_escape_is_written_out(engine, constraint, text):
    assert engine.generate("a", greedy(40, **constraint))["text"] == text
