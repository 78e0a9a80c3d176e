from modeld import cameras, constants
from models import sources

Import("env")

# For models with symbolic dimensions, such as {"yunet": {"input": (1, 3, 160, 160)}}.
SHAPES = {}

artifacts = []
for name, onnx in sources.find(env).items():
    big = name.startswith("big_")
    if big and env["USBGPU"] in ("", "0"):
        continue
    on_usb = {"profile": "usbgpu", "optional": True} if big and not env.TinygradProfile().cross else {}
    if model := env.TinygradModel(env.fs.File(f"models/{name}_tinygrad.pkl"), onnx, shapes=SHAPES.get(name), **on_usb):
        artifacts += model + env.OnnxMetadata(env.fs.File(f"models/{name}_metadata.pkl"), onnx, shapes=SHAPES.get(name))

for camera in cameras.CAMERAS:
    artifacts += env.DrivingWarp(f"models/{cameras.driving_warp(camera)}", camera=camera, size=constants.DRIVING_SIZE)
    artifacts += env.LumaWarp(f"models/{cameras.luma_warp(camera)}", camera=camera, size=constants.MONITORING_SIZE)

Return("artifacts")
