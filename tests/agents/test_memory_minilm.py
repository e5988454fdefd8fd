"""Recall with a real embedding model, which is downloaded.

pip install onnxruntime 'tokenizers>=1' huggingface_hub
PERDURE_TEST_MODELS=1 pytest tests/agents/test_memory_minilm.py -s
"""

import os

import pytest

from perdure.agents.memory import Memory

pytestmark = pytest.mark.skipif(
    not os.environ.get("PERDURE_TEST_MODELS"), reason="set PERDURE_TEST_MODELS=1 to download it"
)

QUESTIONS = {
    "Which city is home?": ("lives_in", "Lisbon"),
    "Any food to avoid?": ("allergic_to", "peanuts"),
    "What is their job?": ("works_as", "a nurse"),
    "Do they have pets?": ("owns", "a golden retriever"),
    "Which musical instrument?": ("plays", "the cello"),
    "What car?": ("drives", "a Toyota Corolla"),
    "Foreign languages?": ("speaks", "Japanese"),
    "Favourite hot beverage?": ("drinks", "green tea"),
    "How do they exercise?": ("runs", "marathons"),
    "Any children?": ("parent_of", "twin daughters"),
}


def minilm():
    import numpy
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.padding = None
    encoder = tokenizer.compile()
    model = InferenceSession(hf_hub_download(name, "onnx/model.onnx"))

    def embed(text):
        ids = numpy.array([encoder.encode(text).ids])
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return model.run(None, given)[0][0].mean(axis=0)

    return lambda texts: [embed(text) for text in texts]


def test_minilm_finds_facts_that_share_no_word_with_the_question(tmp_path):
    def hits(memory):
        found = {q: memory.recall_facts(q, limit=1, user_id="alice") for q in QUESTIONS}
        return sum([f.object for f in found[q]] == [fact[1]] for q, fact in QUESTIONS.items())

    with (
        Memory(tmp_path / "m.db", embedder=minilm()) as semantic,
        Memory(tmp_path / "m.db") as plain,
    ):
        for fact in QUESTIONS.values():
            semantic.remember("user", *fact, user_id="alice")
        by_meaning, by_keyword = hits(semantic), hits(plain)
    print(f"Right first, of {len(QUESTIONS)}: {by_meaning} by meaning, {by_keyword} by keyword")
    assert by_meaning >= 8 and by_keyword == 0
