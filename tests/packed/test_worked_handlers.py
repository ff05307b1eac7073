"""The ready-made handlers for images and speech, in process, against transformers."""

import io
import json
import runpy
import wave

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import tensorferry
from tensorferry import Error, InvalidInput, Spec
from tests.packed import tiny
from tests.packed.tiny import HANDLERS, loaded
from tests.paths import ROOT

RESNET = transformers.ResNetForImageClassification
VIT = transformers.ViTForImageClassification
SPEECH = ROOT / "tests" / "data" / "speech.wav"  # espeak-ng's voice, in 16 bits at 16 kHz
SAID = "Please open the window."
LEVELS = np.array([[0, 60, 128, 255]], np.uint8)


def png(image, **options):
    image.save(file := io.BytesIO(), options.pop("format", "PNG"), **options)
    return file.getvalue()


def pictures():
    grey = Image.fromarray(LEVELS)
    deep = Image.fromarray(LEVELS.astype(np.uint16) * 257)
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


def image_model(folder, kind, dtype=torch.float32, **options):
    """Each family has its own kind of processor."""
    if "ResNet" in kind.__name__:
        config = kind.config_class(embedding_size=4, hidden_sizes=[8], depths=[1], **options)
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    else:
        config = kind.config_class(image_size=32, patch_size=8, **tiny.SIZES, **options)
        processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return tiny.saved(folder, kind(config).to(dtype), processor)


def noise(height=40, width=60):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (RESNET, {"id2label": {0: "cat", 1: "dog"}}),
        (RESNET, {"num_labels": 1}),
        (RESNET, {"num_labels": 3, "dtype": torch.bfloat16}),
        (VIT, {"num_labels": 7, "problem_type": "multi_label_classification"}),
        (VIT, {"num_labels": 1, "problem_type": "regression"}),
    ],
)
def test_classification_is_the_pipelines(tmp_path, kind, options):
    image_model(tmp_path, kind, **options)
    reference = transformers.pipeline("image-classification", str(tmp_path), device="cpu")
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    with loaded("jpeg", tmp_path) as model:
        tiny.assert_only_forward_has_the_weights(model)
        for pixels in (noise(), noise(3, 9), noise(9, 3)):
            data = png(Image.fromarray(pixels), exif=on_its_side)
            answer = model.predict(data)
            expected = reference(Image.open(io.BytesIO(data)))
            assert answer["labels"] == [each["label"] for each in expected]
            np.testing.assert_allclose(answer["scores"], [each["score"] for each in expected], 1e-5)


@pytest.mark.parametrize("family", ["Yolos", "ConditionalDetr"])
def test_detection_is_the_pipelines(tmp_path, family):
    options = {"id2label": {0: "boat", 1: "car", 2: "gull"}}
    if family == "Yolos":
        options |= tiny.SIZES | {"image_size": [64, 64], "num_detection_tokens": 5}
    else:
        sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
        options |= {"backbone_config": transformers.ResNetConfig(**sizes), "num_queries": 40}
        options |= {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.4}
    kind = getattr(transformers, f"{family}ForObjectDetection")
    processor = getattr(transformers, f"{family}ImageProcessorPil")
    size = {"shortest_edge": 64, "longest_edge": 96}
    tiny.saved(tmp_path, kind(kind.config_class(**options)), processor(size=size))
    reference = transformers.pipeline("object-detection", str(tmp_path), device="cpu")
    expected = reference(Image.fromarray(noise()), threshold=0.001)
    with loaded("detector", tmp_path) as model:
        tiny.assert_only_forward_has_the_weights(model)
        images = noise().transpose(2, 0, 1)[None]
        [found] = model.predict({"images": images, "min_score": 0.001})
    assert found["names"] == [each["label"] for each in expected] != []
    np.testing.assert_allclose(found["scores"], [each["score"] for each in expected], 1e-4)
    assert found["boxes"].int().tolist() == [list(each["box"].values()) for each in expected]


@pytest.mark.parametrize("kind", [transformers.Dinov2Model, VIT, RESNET])
def test_image_features_are_the_pipelines(tmp_path, kind):
    image_model(tmp_path, kind)
    reference = transformers.pipeline("image-feature-extraction", str(tmp_path), device="cpu")
    expected = reference(Image.fromarray(noise()), return_tensors=True)
    with loaded("dinov2", tmp_path) as model:
        tiny.assert_only_forward_has_the_weights(model)
        torch.testing.assert_close(model.predict(noise())["last_hidden_state"], expected)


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
        ((wav(voice), 8000), "the file's is 16000"),
        ((voice.astype(np.float32), 16000), "floats from -1 to 1"),
        ((np.full(9, np.nan), 16000), "got nan"),
        ((voice.astype(np.int32), 16000), "got torch.int32"),
        ((np.stack([voice, voice]), 16000), "channels come first"),
        ((np.zeros(301 * 4000, np.int16), 4000), "at most 300 s"),
        (wav(voice[:0]), "no samples"),
        (wav(voice)[:9000], "cut short"),
        (b"ID3\x04" + bytes(99), "expected a whole WAV"),
        ((voice, 16000, "elvish"), "language to be one of af, am"),
        ("talk.wav", "got str"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            speech.predict(request)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("container", "samples"),
    [
        ("WAVEX", "PCM_24"),
        ("WAV", "FLOAT"),
        ("WAV", "ULAW"),
        ("RF64", "PCM_16"),
        ("AIFF", "PCM_16"),
        ("FLAC", "PCM_24"),
        ("OGG", "VORBIS"),
        ("MP3", "MPEG_LAYER_III"),
    ],
)
def test_a_sound_file_is_read_whole_or_refused(speech, voice, container, samples):
    sound = np.tile(voice / 2**16, 3)
    soundfile.write(file := io.BytesIO(), sound, 16000, samples, format=container)
    data = file.getvalue()
    read = speech.handler.prepare({"audio": data})["samples"].numpy()
    assert np.linalg.norm(read - sound) < np.linalg.norm(sound) / 10
    with pytest.raises(InvalidInput, match=r"cut short|expected a whole"):
        speech.predict(data[: len(data) * 3 // 4])


@pytest.mark.hub
def test_a_wav_file_from_a_pipe_has_no_sizes(speech, voice):
    data = wav(voice)
    unknown = b"\xff" * 4
    piped = data[:4] + unknown + data[8:40] + unknown + data[44:]
    assert len(speech.handler.prepare({"audio": piped})["samples"]) == len(voice)


def test_speech_with_a_ctc_model_is_the_pipelines(tmp_path, voice):
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "|": 1, "A": 2, "B": 3}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"))
    config = transformers.Wav2Vec2Config(vocab_size=4, conv_dim=[8] * 7, **tiny.SIZES)
    network = transformers.Wav2Vec2ForCTC(config)
    del network.wav2vec2.masked_spec_embed  # as in facebook/wav2vec2-base-960h
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    tiny.saved(tmp_path, network, processor)
    reference = transformers.pipeline("automatic-speech-recognition", str(tmp_path), device="cpu")
    expected = reference((voice / 2**15).astype(np.float32))["text"]
    assert "AA" in expected or "BB" in expected
    with loaded("speech", tmp_path) as model:
        assert model.predict(SPEECH.read_bytes()) == expected
        assert set(model.predict((np.full(9, 0.5), 16000))) <= set("AB ")
        with pytest.raises(InvalidInput, match="cannot be told a language"):
            model.predict((voice, 16000, "en"))


def test_speech_is_not_cut_at_generates_default_length(tmp_path, voice):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 14}
    layers = {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1}
    heads = {"encoder_num_attention_heads": 2, "decoder_num_attention_heads": 2}
    config = transformers.MoonshineConfig(**sizes, **layers, **heads)
    network = transformers.MoonshineForConditionalGeneration(config)
    network.generation_config.suppress_tokens = [0, 1, 3]
    network.generation_config.min_new_tokens = 30
    network.generation_config.exponential_decay_length_penalty = (30, 9.0)
    tiny.saved(tmp_path, network, tiny.word_tokenizer(), transformers.Wav2Vec2FeatureExtractor())
    with loaded("speech", tmp_path) as model:
        assert len(model.predict((voice, 16000)).split()) >= 30
