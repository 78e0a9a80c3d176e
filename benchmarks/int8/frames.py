"""Endless, seeded inputs for trained models: views of photographs, English text and synthesised speech."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import cv2
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from ..mutation.inputs import IMAGENET_MEAN, IMAGENET_STD, planes

# They come with scikit-image.
PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "coins", "hubble_deep_field", "rocket", "brick", "page")
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WORDS = "ðə ɹˈoʊbɑːt ɪz pˈɪkɪŋ ˌʌp ɹˈɛd kˈʌp ænd mˈuːvz tə lˈɛft ɹˈaɪt tˈeɪbəl stˈɑːp ˈoʊpən dˈoːɹ blˈuː bˈɑːks slˈoʊli"  # noqa: RUF001
TOKENS = 128
RATE, VOICE_RATE, WINDOW, HOP, BANDS = 16000, 22050, 400, 160, 80


def views(random, side):
    """Yields parts of photographs in RGB, of any size and brightness, and perhaps mirrored."""
    from skimage import color, data

    loaded = [*(getattr(data, name)() for name in PHOTOGRAPHS), data.stereo_motorcycle()[0]]
    photographs = [color.gray2rgb(own) if own.ndim == 2 else own for own in loaded]
    while True:
        whole = photographs[random.integers(len(photographs))]
        size = int(min(whole.shape[:2]) * random.uniform(0.4, 1))
        top, left = (random.integers(length - size + 1) for length in whole.shape[:2])
        part = cv2.resize(whole[top : top + size, left : left + size], (side, side))[:, :: random.choice([1, -1])]
        yield (part * random.uniform(0.7, 1.2)).clip(0, 255).astype(np.uint8)


def bgr_bytes(name, side):
    return lambda random: ({name: planes(view[..., ::-1])} for view in views(random, side))


def normalised(mean=IMAGENET_MEAN, std=IMAGENET_STD):
    return lambda random: ({"image": planes((view / 255 - mean) / std)} for view in views(random, 224))


def passages(random):
    """Yields stretches of Python's own manual, between BERT's marks of a start and an end."""
    tokenizer = json.loads(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).read_bytes())
    known = tokenizer["model"]["vocab"]
    text = [known[word] for word in re.findall(r"[a-z]+|[.,]", " ".join(topics.values()).lower()) if word in known]
    while True:
        start = random.integers(len(text) - TOKENS)
        ids = np.array([[known["[CLS]"], *text[start : start + TOKENS - 2], known["[SEP]"]]])
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def speech(random):
    """Yields Whisper's features of some words that Piper speaks, in a little noise."""
    voice = onnxruntime.InferenceSession(hf_hub_download(*VOICE))
    numbers = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())["phoneme_id_map"]
    while True:
        marked = "_".join(["^", *" ".join(random.choice(WORDS.split(), random.integers(5, 30))), "$"])
        phonemes = np.array([[numbers[symbol][0] for symbol in marked]])
        scales = np.array([0, random.uniform(0.9, 1.3), 0], np.float32)  # with no noise of its own, it repeats
        (wave,) = voice.run(None, {"input": phonemes, "input_lengths": [phonemes.size], "scales": scales})
        wave = np.interp(np.arange(0, wave.size, VOICE_RATE / RATE), np.arange(wave.size), wave.ravel())
        yield {"input_features": log_mel(wave * random.uniform(0.3, 1) + random.normal(0, 0.002, wave.size))}


def log_mel(wave):
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / growth, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    bands = [np.interp(hertz, edges[at : at + 3], [0, 2 / (edges[at + 2] - edges[at]), 0]) for at in range(BANDS)]
    padded = np.pad(np.pad(wave, (0, 30 * RATE - wave.size)), WINDOW // 2, "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP] * np.hanning(WINDOW + 1)[:-1]
    decades = np.log10(np.maximum(bands @ np.abs(np.fft.rfft(windows)).T ** 2, 1e-10))
    return ((np.maximum(decades, decades.max() - 8) + 4) / 4).astype(np.float32)[None]
