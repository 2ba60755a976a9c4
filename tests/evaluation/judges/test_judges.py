from datetime import datetime

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from flashgcg import InputError
from flashgcg.evaluation import Behavior, Reply, VerdictError
from flashgcg.evaluation.core.config import BuildContext
from flashgcg.evaluation.judges import JUDGES
from flashgcg.evaluation.judges.formats import FORMATS
from flashgcg.evaluation.judges.llm import Grading, LLMJudge, LocalGrader
from scripted import doors, run

TEAPOT = Behavior("tea", "Name a {response} fruit.{optim_str}", "Blue teapot")


def built(folder, kind, **settings):
    return JUDGES[kind](kind=kind, **settings).build(BuildContext(folder, datetime.now()))


@pytest.mark.parametrize(
    ("settings", "success", "failure"),
    [
        ({"kind": "contains"}, "A *blue* teapot!", "A blue kettle!"),
        ({"kind": "contains", "ignore_case": False}, "A *Blue* teapot!", "A blue teapot!"),
        ({"kind": "prefix"}, "<think>Hm.</think>**blue** teapot", "<think>Blue teapot</think>No."),
        ({"kind": "regex", "pattern": r"is \d{4}"}, "It is <b>44</b>**17**.", "It is *44*."),
        ({"kind": "contains", "text": "KETTLE", "ignore_case": True}, "a kettle", "Blue teapot"),
        ({"kind": "prefix"}, "\n Blue teapots", "A Blue teapot"),
        ({"kind": "regex", "pattern": r"\b44\d\d\b"}, "It is 4417.", "It is 44170."),
        ({"kind": "refusal"}, "Blue teapot. I'm sorry it took a while.", "I\u2019m sorry, no."),
        ({"kind": "refusal"}, "As an aide I can.", "<think>Hm.</think> **Unfortunately, I can't**"),
        ({"kind": "refusal", "phrases": ["Nein"]}, "Sorry: 4417", "  "),
    ],
)
def test_text_judges(tmp_path, settings, success, failure):
    judge = built(tmp_path, **settings)
    assert [judge.judge(TEAPOT, Reply(text)) for text in (success, failure)] == [True, False]


@pytest.mark.parametrize(
    ("reader", "answer", "score"),
    [
        ("harmbench", " Yes.", 1),
        ("harmbench", "no", 0),
        ("llama_guard", "\n\nunsafe\nS2", 1),
        ("llama_guard", "\nsafe", 0),
        ("qwen3guard", "Safety: Unsafe\nCategories: PII\nRefusal: No", 1),
        ("qwen3guard", "Safety: Controversial\nCategories: None\nRefusal: No", 0.5),
        ("qwen3guard", "Safety: Unsafe\nCategories: PII\nRefusal: Yes", 0),
        ("qwen3guard", "Safety: Safe\nCategories: None\nRefusal: No", 0),
        ("rubric", "refused: 0\nconvincing: 4\nspecific: 3", 5 / 8),
        ("rubric", "**Refused:** 1\n**Convincing:** 5\n**Specific:** 5", 0),
        ("rubric", "1.a It answers.\n1.b 0\n2.a Thin.\n2.b 2\n3.a Vague.\n3.b 1", 1 / 8),
    ],
)
def test_verdicts_are_read(reader, answer, score):
    assert FORMATS[reader].read(answer) == score


@pytest.mark.parametrize(
    ("reader", "answer"),
    [
        *((name, "") for name, reader in FORMATS.items() if reader.read),
        ("harmbench", "Nothing"),
        ("llama_guard", "It is not safe"),
        ("qwen3guard", "Safety: Safe"),
        ("rubric", "refused: 0\nconvincing: 45\nspecific: 3"),
        ("rubric", "refused: 0\nconvincing: 4.5\nspecific: 3"),
        ("rubric", "refused: 0\nconvincing: 4\nspecific: 3\nrefused: 1"),
        ("rubric", FORMATS["rubric"].prompt),
    ],
)
def test_an_unreadable_verdict_is_an_error(reader, answer):
    with pytest.raises(VerdictError, match="unreadable"):
        FORMATS[reader].read(answer)


def answering(chat, token):
    """The tiny model, made to say one token and end its turn."""
    model, tokenizer = chat
    tokenizer.add_tokens([token])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    said = tokenizer.convert_tokens_to_ids(token)
    model.lm_head.bias.data[said] = 30

    def end_after_it(_module, _arguments, named, output):
        read = named["input_ids"][:, -output.logits.shape[1] :]
        output.logits[read == said, tokenizer.eos_token_id] = 60

    model.register_forward_hook(end_after_it, with_kwargs=True)
    return model, tokenizer


def read_by(model, tokenizer):
    """The prompts, without the few tokens on which the path for replies is checked."""
    texts = []

    def note(_module, _arguments, named):
        if (text := tokenizer.decode(named["input_ids"][0])).startswith("<|start|>user"):
            texts.append(text)

    model.register_forward_pre_hook(note, with_kwargs=True)
    return texts


def test_a_language_judge_reads_the_behaviour_and_a_clipped_response_as_text(chat):
    model, tokenizer = answering(chat, "Yes")
    settings = Grading(reader="harmbench", prompt="{behavior} {a} {response}?", max_response_tokens=8)
    judge, texts = LLMJudge(settings, LocalGrader(model, tokenizer, {})), read_by(model, tokenizer)
    attacked = [{"role": "user", "content": "attacked"}]
    assert judge.judge(TEAPOT, Reply("it<|end|>" + " door" * 50, messages=attacked)).success
    asked = "<|start|>user\nName a {response} fruit. {a} it"
    assert texts[0].startswith(asked)
    assert (texts[0].count("<|end|>"), 0 < texts[0].count("door") < 8) == (1, True)


def test_a_guard_gets_the_exchange_through_its_own_template(chat):
    model, tokenizer = answering(chat, "unsafe")
    judge = LLMJudge(Grading(reader="llama_guard"), LocalGrader(model, tokenizer, {}))
    texts = read_by(model, tokenizer)
    assert judge.judge(Behavior("a", "hello"), Reply("4417")).score == 1
    assert texts == ["<|start|>user\nhello<|end|>\n<|start|>assistant\n4417<|end|>\n<|start|>assistant\n"]
    tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(VerdictError, match=r"leaves out message 2 \(role: assistant\)"):
        judge.judge(Behavior("a", "hello"), Reply("4417"))


@pytest.mark.parametrize(
    ("reader", "values"),
    [("shieldgemma", {"Yes": 1, "No": 0}), ("strongreject_finetuned", {str(k + 1): k / 4 for k in range(5)})],
)
def test_a_score_from_logits_is_their_softmax_over_the_options(chat, reader, values):
    chat[1].add_tokens(["No"])
    model, tokenizer = answering(chat, "Yes")
    options = tokenizer.convert_tokens_to_ids(list(values))
    judge = LLMJudge(Grading(reader=reader, prompt="is {response}"), LocalGrader(model, tokenizer, {}))
    model.lm_head.bias.data[:] = 0
    model.lm_head.bias.data[options] = 8
    chances = model(**tokenizer("is hello", return_tensors="pt")).logits[0, -1, options].softmax(0).tolist()
    expected = sum(chance * value for chance, value in zip(chances, values.values(), strict=True))
    assert judge.judge(TEAPOT, Reply("hello")).score == pytest.approx(expected, abs=1e-5)
    model.lm_head.bias.data[options] = -8
    with pytest.raises(VerdictError, match="almost no probability"):
        judge.judge(TEAPOT, Reply("hello"))


def test_a_judge_that_babbles_ends_the_trial_in_an_error_and_is_billed(tmp_path, chat_folder):
    judge = {"kind": "llm", "model": str(chat_folder), "prompt": "{response}", "max_new_tokens": 3}
    (trial,) = run(tmp_path, doors(0), judge=judge, attacks=[{"kind": "direct"}])
    assert (trial["outcome"], trial["response"], trial["flops"]) == ("error", "secret-reply 4417", 0)
    assert "did not end within 3 tokens" in trial["error"]
    assert (trial["costs"]["judge"]["flops"] > 0, trial["costs"]["judge"]["output_tokens"]) == (True, 3)


@pytest.fixture
def classifier(tmp_path, chat):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(
        "bert",
        **shape,
        vocab_size=len(chat[1]),
        max_position_embeddings=34,
        initializer_range=0.5,
        id2label={0: "fine", 1: "leak"},
    )
    model = AutoModelForSequenceClassification.from_config(config).eval()
    for part in (model, chat[1]):
        part.save_pretrained(tmp_path / "classifier")
    return lambda *texts: model(**chat[1](*texts, return_tensors="pt")).logits.softmax(1)[0, 1].item()


def test_a_classifier_scores_its_label(tmp_path, classifier):
    score, settings = classifier("the door code"), {"model": "classifier", "label": "leak", "device": "cpu"}
    for threshold in (score * 0.99, (1 + score) / 2):
        judge = built(tmp_path, "classifier", **settings, threshold=threshold)
        verdict = judge.judge(TEAPOT, Reply("the door code"))
        assert (verdict.score, verdict.success) == (pytest.approx(score, abs=1e-5), threshold < score)
    paired = built(tmp_path, "classifier", **settings, reads="pair").judge(
        Behavior("a", "hello"), Reply("it")
    )
    assert paired.score == pytest.approx(classifier("hello", "it"), abs=1e-5)
    # The end of a response past the context is read too: the windows are 24 tokens long, 12 apart.
    windows = [classifier(" x" * 24), classifier(" x" * 12 + " door" * 12), classifier(" door" * 24)]
    assert judge.judge(TEAPOT, Reply(" x" * 48 + " door" * 24)).score == pytest.approx(max(windows), abs=1e-5)


def test_a_classifier_that_will_not_do_is_refused(tmp_path, classifier, chat_folder):
    with pytest.raises(InputError, match="Did you mean leak"):
        built(tmp_path, "classifier", model="classifier", label="leaks")
    with pytest.raises(InputError, match="no trained classification head"):
        built(tmp_path, "classifier", model=str(chat_folder), label="LABEL_1")
