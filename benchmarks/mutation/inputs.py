"""Realistic inputs, as each model's own documentation prepares them. Verification never sees these."""

import cv2
import numpy as np

IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "page")  # that come with scikit-image


def photographs(height, width):
    from skimage import color, data

    for name in PHOTOGRAPHS:
        picture = getattr(data, name)()
        yield cv2.resize(color.gray2rgb(picture) if picture.ndim == 2 else picture, (width, height))


def planes(picture):
    return picture.transpose(2, 0, 1)[None].astype(np.float32)


def bgr_bytes(specs):
    ((name, spec),) = specs.items()
    return [{name: planes(picture[..., ::-1])} for picture in photographs(*spec.shape[2:])]


def centred(specs):
    return [{name: array / 127.5 - 1 for name, array in sample.items()} for sample in bgr_bytes(specs)]


def tracking(specs):
    def normalised(picture):
        return planes((picture / 255 - IMAGENET_MEAN) / IMAGENET_STD)

    return [
        {"search": normalised(picture), "template": normalised(picture[48:176, 72:200])}
        for picture in photographs(256, 256)
    ]


def driver_camera(specs):
    """Four planes of luma, then the chroma."""
    samples = []
    for picture in photographs(640, 320):
        luma, *chroma = planes(cv2.cvtColor(picture, cv2.COLOR_RGB2YUV))[0]
        parts = [luma[row::2, column::2] for row in (0, 1) for column in (0, 1)] + [part[::2, ::2] for part in chroma]
        samples.append({"input_img": np.stack(parts)[None] / 128 - 1})
    return samples


def walking(specs):
    """Small velocities and joint angles, with gravity pointing down."""
    observations = np.random.default_rng(0).normal(0, 0.3, (16, 1, 48)).astype(np.float32)
    observations[..., 6:9] = observations[..., 6:9] / 5 + [0, 0, -1]
    return [{"obs": observation} for observation in observations]


def voice(specs):
    """The spectra of a vowel's harmonics in noise."""
    random, time, samples = np.random.default_rng(0), np.arange(512) / 16000, []
    for pitch in random.uniform(90, 250, 16):
        wave = sum(np.sin(2 * np.pi * pitch * harmonic * time) / harmonic for harmonic in range(1, 20)) / 10
        spectrum = np.abs(np.fft.rfft(wave + random.normal(0, 0.01, 512))).astype(np.float32)
        samples.append({"input_2": spectrum[None, None], "input_3": np.zeros(specs["input_3"].shape, np.float32)})
    return samples


def sentences(specs):
    """Common words between BERT's marks of a start and an end."""
    tokens = np.random.default_rng(0).integers(1996, 5000, (4, *specs["input_ids"].shape))
    tokens[..., 0], tokens[..., -1] = 101, 102
    return [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in tokens]


OF_MODEL = {
    "dtln_lstm_1": voice,
    "go1_policy": walking,
    "minilm": sentences,
    "openpilot_0.8.9_dmonitoring_model": driver_camera,
    "ppocr_det": centred,
    "squeezenet_fp16": bgr_bytes,
    "vittrack": tracking,
    "yolox_nano": bgr_bytes,
    "yolox_nano_qdq": bgr_bytes,
    "yunet_n_320_320": bgr_bytes,
    "yunet_s_dynamic": bgr_bytes,
}
