"""Speech recognition. Takes a sound file or a tensor of samples, and returns the text.

pip install soundfile
tensorferry pack openai/whisper-tiny --name speech --handler handlers/speech_handler.py

text = client.predict("speech", Path("talk.wav").read_bytes())
text = client.predict("speech", {"audio": samples, "sample_rate": 44100, "language": "en"})

The model may generate its text, as Whisper does, or label each frame (CTC), as wav2vec 2.0 does.
Either takes up to about 30 s of mono floats at one rate, and gives wrong words for anything else
without an error. So the handler converts all audio to that format, or refuses it.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from typing import Any

import soundfile
import torch
from transformers import AutoProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import tensorferry
from tensorferry import InvalidInput

MAX_SECONDS = 300  # a request has to end within the model's responseTimeout
MAX_CHANNELS = 8
MAX_TOKENS = 448  # for 30 s of speech, if the model has no limit of its own
MAX_SAMPLES = MAX_SECONDS * MAX_CHANNELS * 48_000  # a small compressed file can hold far more
UNKNOWN_SIZE = 0x7F000000  # a file that was written to a pipe claims this many bytes or more


def read_sound(data: bytes) -> tuple[torch.Tensor, int]:
    """The samples as floats of shape [samples, channels], and their rate."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            limit = MAX_SAMPLES // file.channels
            samples = file.read(limit + 1, dtype="float32", always_2d=True)
            if len(samples) > limit:
                raise InvalidInput(f"expected at most {MAX_SAMPLES:,} samples in a file; split it")
            if is_cut_short(file, data, len(samples)):
                raise InvalidInput(f"the sound file is cut short, after {len(samples)} samples")
            return torch.from_numpy(samples), file.samplerate
    except soundfile.LibsndfileError as error:
        raise InvalidInput(
            f"expected a whole WAV, FLAC, Ogg or MP3 file ({error.error_string}); convert it with "
            "ffmpeg -i FILE out.wav, or send its samples as a tensor"
        ) from None


def is_cut_short(file: Any, data: bytes, count: int) -> bool:
    """libsndfile reads as much as there is, and mentions the rest only in its log."""
    if file.format == "MP3":  # without one of these headers, its length is only an estimate
        return count < file.frames and (b"Xing" in data or b"Info" in data)
    pattern = r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)"
    sizes = re.findall(pattern, file.extra_info)
    lacks_bytes = any(int(present) < int(claimed) < UNKNOWN_SIZE for claimed, present in sizes)
    return lacks_bytes or "lacks an end-of-stream" in file.extra_info


def to_mono(samples: torch.Tensor) -> torch.Tensor:
    if samples.dtype is torch.int16:
        samples = samples / 2**15
    if not samples.is_floating_point():
        raise InvalidInput(f"expected int16 samples, or floats from -1 to 1, got {samples.dtype}")
    if not samples.numel():
        raise InvalidInput("expected audio, got no samples")
    if samples.ndim == 1 or samples.shape[:-1] == (1,):
        samples = samples.reshape(-1, 1)
    if samples.ndim != 2 or samples.shape[1] > MAX_CHANNELS:
        # [2, samples] is ambiguous: it could be two recordings, or two channels of one.
        raise InvalidInput(
            "expected one recording as [samples] or [samples, channels], got "
            f"{list(samples.shape)}; if its channels come first, send its .T"
        )
    samples = samples.float()
    if not (peak := samples.abs().max()) <= 2:  # decoders overshoot a little; NaN fails too
        raise InvalidInput(f"expected floats from -1 to 1, got {peak:g}; scale them, or send int16")
    mono = samples.mean(1)
    loudest = samples[:, samples.square().sum(0).argmax()]
    # Channels of opposite polarity cancel out in the mean. If so, use the loudest channel.
    return mono if mono.norm() >= loudest.norm() / MAX_CHANNELS else loudest


def resampled(samples: torch.Tensor, rate: int, new_rate: int) -> torch.Tensor:
    """Resample with an FFT, which drops the frequencies that the new rate cannot represent."""
    if rate == new_rate:
        return samples
    count = max(round(len(samples) * new_rate / rate), 1)
    spectrum = torch.fft.rfft(samples, norm="forward")
    result: torch.Tensor = torch.fft.irfft(spectrum, count, norm="forward")
    return result


def split_at_pauses(samples: torch.Tensor, rate: int) -> Iterator[torch.Tensor]:
    """Split into pieces of 20 to 30 s, each ending at a quiet moment so that no word is cut.

    The last piece may be shorter.
    """
    start = 20 * rate
    end = 30 * rate
    step = rate // 5
    while len(samples) > end:
        quietest = int(samples[start:end].view(-1, step).square().sum(1).argmin())
        cut = start + quietest * step + step // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


class Transcriber(tensorferry.TensorHandler):
    inputs = {
        "audio": tensorferry.Spec(),
        "sample_rate": tensorferry.Spec(int, optional=True),
        "language": tensorferry.Spec(str, optional=True),
    }

    def load(self, model_dir: str) -> Any:
        model = super().load(model_dir)
        init = self.model_yaml_config.get("tensorferry", {}).get("init") or {}
        self.processor: Any = AutoProcessor.from_pretrained(  # type: ignore[no-untyped-call]
            model.name_or_path, trust_remote_code=init.get("trust_remote_code") is True
        )
        self.rate = self.processor.feature_extractor.sampling_rate
        return model

    def prepare(self, value: dict[str, Any]) -> dict[str, Any]:
        audio = value["audio"]
        rate = value.get("sample_rate")
        if isinstance(audio, bytes):
            audio, own_rate = read_sound(audio)
            if rate not in (None, own_rate):
                raise InvalidInput(f"sample_rate is {rate}, but the file's is {own_rate}")
            rate = own_rate
        if not isinstance(audio, torch.Tensor):
            raise InvalidInput(
                f"expected a sound file's bytes or a tensor, got {type(audio).__name__}"
            )
        if rate is None or not 4000 <= rate <= 384_000:
            raise InvalidInput(f"expected the audio's sample_rate in Hz, such as 16000, got {rate}")
        samples = to_mono(audio)
        if (seconds := len(samples) / rate) > MAX_SECONDS:
            raise InvalidInput(f"expected at most {MAX_SECONDS} s, got {seconds:.1f} s; split it")
        language = self.checked_language(value.get("language"))
        return {"samples": resampled(samples, rate, self.rate), "language": language}

    def forward(self, samples: torch.Tensor, language: str | None) -> str:
        texts = []
        for piece in split_at_pauses(samples.cpu(), self.rate):
            if piece.abs().max() < 1e-4:  # Whisper makes up words for silence
                continue
            texts.append(self.transcribe(piece, language).strip())
        return " ".join(filter(None, texts))

    def transcribe(self, samples: torch.Tensor, language: str | None) -> str:
        # A model's convolutions need some length to work on.
        samples = torch.nn.functional.pad(samples, (0, max(self.rate // 10 - len(samples), 0)))
        features = self.processor.feature_extractor(
            samples.numpy(), sampling_rate=self.rate, return_tensors="pt"
        )
        features = features.to(self.device, self.model.dtype)
        if not self.model.can_generate():
            # Its special token for a blank has to stay, as that separates double letters.
            return str(self.processor.tokenizer.decode(self.model(**features).logits[0].argmax(-1)))
        options: dict[str, Any] = {"language": language} if language else {}
        if not self.model.generation_config.max_length:  # the default would stop at 20 tokens
            options["max_length"] = MAX_TOKENS
        [tokens] = self.model.generate(**features, **options)
        return str(self.processor.tokenizer.decode(tokens, skip_special_tokens=True))

    def checked_language(self, language: str | None) -> str | None:
        """Whisper takes a code such as "de" or a name such as "german". Other models take none."""
        if language is None:
            return None
        known = getattr(getattr(self.model, "generation_config", None), "lang_to_id", None)
        if not known:
            raise InvalidInput("this model cannot be told a language; leave that out")
        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
        if f"<|{code}|>" not in known:
            codes = ", ".join(sorted(token.strip("<|>") for token in known))
            raise InvalidInput(f"expected language to be one of {codes}")
        return code

    def examples(self) -> list[dict[str, Any]]:
        return [{"audio": torch.sin(torch.arange(16000) * 0.1) / 2, "sample_rate": 16000}]
