"""Downloads the two models, and writes the small files that go with them.

Usage: python prepare.py [PHONEMES]
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER = "Xenova/whisper-tiny"
# "The robot is picking up the red cup.", as `espeak-ng -q --ipa -v en-us` writes it.
SENTENCE = "ðə ɹˈoʊbɑːt ɪz pˈɪkɪŋ ˌʌp ðə ɹˈɛd kˈʌp."  # noqa: RUF001
RATE, WINDOW, BANDS = 16000, 400, 80
FEATURES = """
    <ir_version: 9, opset_import: ["": 18]>
    features (float[1, 1, 480000] audio) => (float[1, 80, 3000] features)
    <int64[6] margins = {0, 0, 200, 0, 0, 40}, float tiny = {1e-10}, float per_decade = {0.4342945},
     float eight = {8}, float four = {4}> {
        padded = Pad <mode = "reflect"> (audio, margins)
        parts = Conv <strides = [160]> (padded, waves)
        squares = Mul(parts, parts)
        powers = MatMul(bands, squares)
        positive = Max(powers, tiny)
        natural = Log(positive)
        decades = Mul(natural, per_decade)
        top = ReduceMax(decades)
        bottom = Sub(top, eight)
        clipped = Max(decades, bottom)
        shifted = Add(clipped, four)
        features = Div(shifted, four)
    }"""


def mel_bands() -> np.ndarray:
    """Triangles of equal area, evenly spaced on a scale that is linear up to 1 kHz and logarithmic above it."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    return triangles * (2 / (edges[2:] - edges[:-2]))[:, None]


def features_model() -> onnx.ModelProto:
    """Whisper's log-mel spectrogram of 30 seconds, with the Fourier transform as a convolution."""
    model, spectra = onnx.parser.parse_model(FEATURES), np.fft.rfft(np.diag(np.hanning(WINDOW + 1)[:-1]), axis=0)
    weights = {"waves": np.concatenate([spectra.real, spectra.imag])[:, None], "bands": np.tile(mel_bands(), 2)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(own), name) for name, own in weights.items())
    return model


def downloaded_json(repository: str, name: str) -> dict:
    return json.loads(Path(hf_hub_download(repository, name)).read_bytes())


shutil.copyfile(hf_hub_download(*VOICE), "voice.onnx")
shutil.copyfile(hf_hub_download(WHISPER, "onnx/encoder_model.onnx"), "encoder.onnx")
shutil.copyfile(hf_hub_download(WHISPER, "onnx/decoder_model_merged.onnx"), "decoder.onnx")
onnx.save(features_model(), "features.onnx")

# Piper puts a blank after each phoneme, and marks the start and the end.
numbers = downloaded_json(VOICE[0], f"{VOICE[1]}.json")["phoneme_id_map"]
marked = "_".join(["^", *(sys.argv[1] if sys.argv[1:] else SENTENCE), "$"])
Path("phonemes.txt").write_text(" ".join(str(numbers[symbol][0]) for symbol in marked))
# Whisper's vocabulary writes a space as a letter of its own.
words = downloaded_json(WHISPER, "vocab.json")
Path("words.txt").write_text("\n".join(sorted(words, key=words.get)).replace("Ġ", " "), encoding="utf-8")
