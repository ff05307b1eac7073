"""Speech recognition with Whisper. Takes a WAV file or a tensor of samples, and returns the text.

tensorferry pack openai/whisper-tiny --name speech --handler handlers/speech_handler.py

text = client.predict("speech", Path("talk.wav").read_bytes())
text = client.predict("speech", {"audio": samples, "sample_rate": 44100, "language": "en"})

Whisper itself takes 30 s of mono floats at 16 kHz, and gives wrong words for anything else without
an error. So the handler converts all audio to that format, or refuses it.
"""

from __future__ import annotations

import io
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import AutoProcessor

import tensorferry
from tensorferry import InvalidInput

MAX_SECONDS = 300  # a request has to end within the model's responseTimeout
MAX_CHANNELS = 8
UNKNOWN_SIZE = 0x7FFF0000  # a WAV file that was written to a pipe claims this many bytes or more


def read_wav(data: bytes) -> tuple[torch.Tensor, int]:
    """The samples as floats of shape [samples, channels], and their rate."""
    try:
        with wave.open(io.BytesIO(data)) as file:
            channels, width, rate, count, *_ = file.getparams()
            frames = file.readframes(count)
    except (wave.Error, EOFError, RuntimeError) as error:
        raise InvalidInput(
            f"expected a WAV file of integer samples ({str(error) or 'it is cut short'}); convert "
            "it with ffmpeg -i FILE -ac 1 -ar 16000 out.wav, or send its samples as a tensor"
        ) from None
    frame_bytes = channels * width
    present = len(frames) // frame_bytes
    if len(frames) < count * frame_bytes < UNKNOWN_SIZE:
        raise InvalidInput(f"the WAV file is cut short: {present} of {count} samples")
    octets = np.frombuffer(frames, np.uint8, present * frame_bytes)
    octets = octets.reshape(-1, channels, width)
    if width == 1:  # only 8-bit samples are unsigned
        return torch.from_numpy(octets[..., 0] / 128 - 1), rate
    # Of wider samples, the top 16 bits are enough.
    return torch.from_numpy(octets[..., -2:].copy().view("<i2")[..., 0] / 2**15), rate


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
    mono, loudest = samples.mean(1), samples[:, samples.square().sum(0).argmax()]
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
    start, end, step = 20 * rate, 30 * rate, rate // 5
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
        self.processor: Any = AutoProcessor.from_pretrained(model.name_or_path)  # type: ignore[no-untyped-call]
        self.rate = self.processor.feature_extractor.sampling_rate
        return model

    def prepare(self, value: dict[str, Any]) -> dict[str, Any]:
        audio, rate = value["audio"], value.get("sample_rate")
        if isinstance(audio, bytes):
            audio, own_rate = read_wav(audio)
            if rate not in (None, own_rate):
                raise InvalidInput(f"sample_rate is {rate}, but the WAV file's is {own_rate}")
            rate = own_rate
        if not isinstance(audio, torch.Tensor):
            raise InvalidInput(
                f"expected a WAV file's bytes or a tensor, got {type(audio).__name__}"
            )
        if rate is None or not 4000 <= rate <= 384_000:
            raise InvalidInput(f"expected the audio's sample_rate in Hz, such as 16000, got {rate}")
        samples = to_mono(audio)
        if (seconds := len(samples) / rate) > MAX_SECONDS:
            raise InvalidInput(f"expected at most {MAX_SECONDS} s, got {seconds:.1f} s; split it")
        return {"samples": resampled(samples, rate, self.rate), "language": value.get("language")}

    def forward(self, samples: torch.Tensor, language: str | None) -> str:
        texts = []
        for piece in split_at_pauses(samples.cpu(), self.rate):
            if piece.abs().max() < 1e-4:  # Whisper makes up words for silence
                continue
            features = self.processor(piece.numpy(), sampling_rate=self.rate, return_tensors="pt")
            features = features.to(self.device, self.model.dtype)
            [tokens] = self.model.generate(**features, language=language)
            texts.append(self.processor.decode(tokens, skip_special_tokens=True).strip())
        return " ".join(texts)

    def examples(self) -> list[dict[str, Any]]:
        return [{"audio": torch.sin(torch.arange(16000) * 0.1) / 2, "sample_rate": 16000}]
