"""The models of examples/speech, as shared libraries, beside onnxruntime."""

import shutil

import numpy as np
import onnxruntime

import scons_tinygrad

from .harness import ROOT, python, scons, table
from .timing import median_seconds

THREADS = 2
PROMPT = np.array([[50258, 50259, 50359, 50363]])
TOKENS = 20


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it takes the cores between its turns
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def their_tokens(decoder, encoded):
    names = [value.name for value in decoder.get_outputs() if value.name.startswith("present")]
    state = {name.replace("present", "past_key_values"): np.zeros((1, 6, 0, 64), np.float32) for name in names}
    tokens, found = PROMPT, []
    for step in range(TOKENS):
        inputs = {"input_ids": tokens, "encoder_hidden_states": encoded, "use_cache_branch": np.array([step > 0])}
        logits, *caches = decoder.run(["logits", *names], inputs | state)
        state |= {name: cache for name, cache in zip(state, caches) if cache.size}
        found.append(tokens := logits[:, -1:].argmax(-1))
    return np.ravel(found).tolist()


def our_tokens(whisper):
    tokens, found = PROMPT, []
    for step in range(TOKENS):
        found.append(
            tokens := whisper.entries["next" if step else "start"](input_ids=tokens)["logits"][:, -1:].argmax(-1)
        )
    return np.ravel(found).tolist()


def run(work):
    shutil.copytree(ROOT / "examples/speech", work, dirs_exist_ok=True)
    python("prepare.py", cwd=work)
    build = (work / "SConstruct").read_text().replace("capacity=", "shared=True, capacity=")
    (work / "SConstruct").write_text(build.replace("state=", "shared=True, state="))
    seconds = scons(work, "libvoice.so", "libwhisper.so").seconds
    voice, whisper = (scons_tinygrad.load(work / f"lib{name}.so", threads=THREADS) for name in ("voice", "whisper"))
    speaker, encoder, decoder = (session_of(work / f"{name}.onnx") for name in ("voice", "encoder", "decoder"))
    phonemes = np.loadtxt(work / "phonemes.txt", np.int64, ndmin=2)
    # With no noise, both speak the same sound.
    said = {"input": phonemes, "input_lengths": np.array([phonemes.size]), "scales": np.float32([0, 1, 0])}
    sound = voice(said)["output"].ravel()
    apart = np.abs(sound - speaker.run(None, said)[0].ravel()).max()
    audio = {
        "audio": np.interp(np.arange(480000) * 22050 / 16000, range(sound.size), sound, right=0)[None, None].astype("f")
    }
    features = {"input_features": session_of(work / "features.onnx").run(None, audio)[0]}
    (encoded,) = encoder.run(["last_hidden_state"], features)
    steps = {
        f"Piper speaks for {sound.size / 22050:.1f} s": (lambda: voice(said), lambda: speaker.run(None, said)),
        "Whisper's encoder": (
            lambda: whisper.entries["hear"](features),
            lambda: encoder.run(["last_hidden_state"], features),
        ),
        f"Whisper's decoder, {TOKENS} tokens": (lambda: our_tokens(whisper), lambda: their_tokens(decoder, encoded)),
    }
    times = {title: [1e3 * median_seconds(step, 2) for step in both] for title, both in steps.items()}
    rows = [[title, ours, theirs, ours / theirs] for title, (ours, theirs) in times.items()]
    table(f"Speech on {THREADS} threads", ["Work", "Ours (ms)", "onnxruntime (ms)", "Ratio"], rows)
    verdict = "agree" if our_tokens(whisper) == their_tokens(decoder, encoded) else "differ"
    print(f"\nThe sounds differ by {apart:.1g}, and the tokens {verdict}. The build takes {seconds:.0f} s.")
