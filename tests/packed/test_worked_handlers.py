"""The handlers in handlers/, in process, against the same models called directly."""

import io
import runpy
import wave

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import tensorferry
from tensorferry import Error, InvalidInput, Spec
from tensorferry.hosts.torchserve.handler import runner_of
from tests.paths import ROOT

HANDLERS = ROOT / "handlers"
MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["The ferry leaves the harbour at seven every morning.", "It rains.", "Boats sail at 7."]
SPEECH = ROOT / "tests" / "data" / "speech.wav"  # espeak-ng's voice, in 16 bits at 16 kHz
SAID = "Please open the window."
LEVELS = np.array([[0, 60, 128, 255]], np.uint8)


def png(image, **options):
    image.save(file := io.BytesIO(), options.pop("format", "PNG"), **options)
    return file.getvalue()


def pictures():
    grey, deep = Image.fromarray(LEVELS), Image.fromarray(LEVELS.astype(np.uint16) * 257)
    half_clear = Image.fromarray(np.dstack([LEVELS, np.uint8([[0, 255, 255, 255]])]))
    first_is_white = [255, 60, 128, 255]
    upside_down = Image.Exif()
    upside_down[0x0112] = 3
    return {
        "grey": (png(grey), LEVELS),
        "16 bits": (png(deep), LEVELS),
        "16 bits, turned": (png(deep, exif=upside_down), LEVELS[:, ::-1]),
        "16 bits, a clear level": (png(deep, transparency=0), first_is_white),
        "palette": (png(grey.convert("P")), LEVELS),
        "palette, a clear colour": (png(grey.convert("P"), transparency=0), first_is_white),
        "grey and alpha": (png(half_clear), first_is_white),
        "colour and alpha": (png(half_clear.convert("RGBA")), first_is_white),
        "CMYK": (png(grey.convert("CMYK"), format="JPEG", quality=100), LEVELS),
    }


@pytest.fixture(scope="module")
def as_seen():
    return runpy.run_path(str(HANDLERS / "jpeg_handler.py"))["as_seen"]


@pytest.mark.parametrize("name", pictures())
def test_a_picture_in_any_mode_is_what_a_viewer_shows(as_seen, name):
    data, levels = pictures()[name]
    pixels = np.asarray(as_seen(Image.open(io.BytesIO(data)))).astype(int)
    np.testing.assert_allclose(pixels, np.dstack([levels] * 3), atol=1)


def test_the_example_classifier_takes_a_model_of_fewer_than_five_classes(tmp_path):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    config = transformers.ResNetConfig(id2label={0: "cat", 1: "dog"}, **sizes)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.BitImageProcessorPil().save_pretrained(tmp_path)
    with tensorferry.load(HANDLERS / "jpeg_handler.py", model=tmp_path) as model:
        [jpeg] = model.handler.examples()
        assert sorted(model.predict(jpeg)["labels"]) == ["cat", "dog"]


def test_a_picture_as_a_tensor_models_example(tmp_path):
    hint = "Images are not decoded; .* handlers/jpeg_handler.py"
    (photo := tmp_path / "photo.png").write_bytes(png(Image.fromarray(LEVELS)))

    class Declared(tensorferry.TensorHandler):
        inputs = {"x": Spec(torch.float32)}

        def load(self, model_dir):
            return torch.nn.ReLU()

    with pytest.raises(Error, match=hint):
        tensorferry.load(Declared, examples=[photo])
    for model in (torch.nn.Conv2d(3, 1, 1), torch.jit.script(torch.nn.ReLU())):
        with pytest.raises(Error, match=f"(?i){hint}"):
            tensorferry.load(tensorferry.TensorHandler, model=model, examples=[photo])


def loaded(job, model, **options):
    return tensorferry.load(HANDLERS / f"{job}_handler.py", model=model, **options)


def assert_pads(model):
    note, _device = runner_of(model.handler).notes
    assert "share a pass" in note
    assert "padded" in note


@pytest.mark.hub
def test_embedding():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    network = transformers.AutoModel.from_pretrained(MINILM)

    def alone(text):
        tokens = tokenizer(text, truncation=True, return_tensors="pt")
        mean = network(**tokens).last_hidden_state[0].mean(0)
        return mean / mean.norm()

    with loaded("embedding", MINILM, config=HANDLERS / "embedding.yaml", batch_size=2) as model:
        assert_pads(model)
        vectors = model.predict(TEXTS)
        torch.testing.assert_close(vectors, torch.stack([alone(text) for text in TEXTS]))
        assert vectors[0] @ vectors[2] > vectors[0] @ vectors[1] + 0.2
        long = "word " * 600
        with pytest.raises(InvalidInput, match=r"at most 512 tokens, got 602 in texts\[1\]"):
            model.predict(["short", long])
        [cut] = model.predict({"texts": [long], "truncate": True})
        torch.testing.assert_close(cut, alone(long))
        for wrong in ([], [1], [["a", "b"]], "one text"):
            with pytest.raises(InvalidInput, match="list"):
                model.predict(wrong)


@pytest.mark.hub
def test_reranking():
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    query = "When does the ferry leave?"
    alone = [network(**tokenizer(query, text, return_tensors="pt")).logits[0, 0] for text in TEXTS]
    with loaded("reranking", RERANKER, config=HANDLERS / "reranking.yaml", batch_size=2) as model:
        assert_pads(model)
        answer = model.predict({"query": query, "passages": TEXTS})
        torch.testing.assert_close(answer["scores"], torch.stack(alone), rtol=0, atol=1e-4)
        assert answer["order"].tolist() == [0, 2, 1]
        long = {"query": query, "passages": ["word " * 600]}
        with pytest.raises(InvalidInput, match=r"at most 512 tokens, .* passages\[0\]"):
            model.predict(long)
        assert model.predict(long | {"truncate": True})["order"].tolist() == [0]
        with pytest.raises(InvalidInput, match="one or more str"):
            model.predict((query, []))


@pytest.fixture(scope="module")
def speech():
    with loaded("speech", "openai/whisper-tiny") as model:
        yield model


@pytest.fixture(scope="module")
def voice():
    with wave.open(str(SPEECH)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").copy()


def wav(frames, channels=1, width=2, rate=16000):
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(frames.tobytes())
    return data.getvalue()


@pytest.mark.hub
def test_speech_is_what_whisper_hears(speech, voice):
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    features = processor(voice / 2**15, sampling_rate=16000, return_tensors="pt")
    [tokens] = speech.handler.model.generate(**features)
    assert processor.decode(tokens, skip_special_tokens=True).strip() == SAID
    assert speech.predict(SPEECH.read_bytes()) == SAID
    assert speech.predict((np.zeros(16000), 16000)) == ""


@pytest.mark.hub
def test_speech_after_30_seconds_is_heard(speech, voice):
    audio = np.concatenate([voice, np.zeros(30 * 16000, np.int16), voice])
    assert speech.predict((audio, 16000, "en")).count(SAID[:-1]) == 2


@pytest.mark.hub
def test_audio_in_any_form_becomes_the_same_samples(speech):
    def tone(rate, hertz=440):
        return np.sin(2 * np.pi * hertz * np.arange(rate) / rate) / 2

    x = tone(16000)
    ints = (x * 2**31).astype("<i4")
    shorts = (ints >> 16).astype("<i2")
    forms = [
        (shorts, 16000),
        (x[None], 16000),
        (tone(8000), 8000),
        (tone(44100) + tone(44100, 12000), 44100),  # too high for 16 kHz, where it would be 4 kHz
        (np.stack([x * 2, x * 0], 1), 16000),
        (np.stack([x, -x], 1), 16000),
        (wav((x * 128 + 128.5).astype(np.uint8), width=1), None),
        (wav(shorts.repeat(2), channels=2), None),
        (wav(ints.view(np.uint8).reshape(-1, 4)[:, 1:], width=3), None),
        (wav(ints, width=4), None),
        (wav((tone(48000) * 2**15).astype("<i2"), rate=48000), None),
    ]
    for audio, rate in forms:
        audio = audio if isinstance(audio, bytes) else torch.from_numpy(audio)
        samples = speech.handler.prepare({"audio": audio, "sample_rate": rate})["samples"]
        np.testing.assert_allclose(samples, x, atol=0.005)


@pytest.mark.hub
def test_unclear_audio_is_refused(speech, voice):
    for request, cause in [
        (voice, "sample_rate in Hz"),
        ((voice, 16), "sample_rate in Hz"),
        ((wav(voice), 8000), "the WAV file's is 16000"),
        ((voice.astype(np.float32), 16000), "floats from -1 to 1"),
        ((np.full(9, np.nan), 16000), "got nan"),
        ((voice.astype(np.int32), 16000), "got torch.int32"),
        ((np.stack([voice, voice]), 16000), "channels come first"),
        ((np.zeros(301 * 4000, np.int16), 4000), "at most 300 s"),
        (wav(voice[:0]), "no samples"),
        (wav(voice)[:9000], "cut short"),
        (b"ID3\x04" + bytes(99), "expected a WAV file"),
        ("talk.wav", "got str"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            speech.predict(request)
