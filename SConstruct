import os
import sys

import scons_tinygrad

DefaultEnvironment(tools=[])  # before any other call of SCons's, which would look for every compiler
sys.path.insert(0, Dir(".").abspath)  # for modeld and models

options = Variables(None, ARGUMENTS)
options.Add("profile", "What to build for; join several with commas. See docs/reference/profiles.md", "")
options.Add("tune", "Search for faster kernels on this GPU this widely, and write tuning.json", "")
options.Add("optimize", "0 has tinygrad write the kernels for every device", "")
options.Add("cache_dir", "SCons's CacheDir, for finished artifacts. Default: none", "")
options.Add("TINYGRAD_ROOT", "A tinygrad checkout. Default: a filled tinygrad_repo/, else the installed one", "")
options.Add("TINYGRAD_CC", "A clang to use. Default: that of the ziglang package", "")
options.Add("TG_CHUNK_BYTES", "The size of a model's parts. Default: 47185920", "")
options.Add("TINYGRAD_REMOTE_CACHE", "The address of a Bazel HTTP cache to read", "")
options.Add("TINYGRAD_REMOTE_CACHE_WRITE", "1 uploads to it too", "")
options.Add("TINYGRAD_SIGNING_KEY", "An Ed25519 private key, to sign uploads and bundles", "")
options.Add("TINYGRAD_TRUSTED_KEY", "An Ed25519 public key; cache entries that it did not sign are refused", "")
options.Add("USBGPU", "1 also builds the big models, if a USB GPU is plugged in", os.environ.get("USBGPU", ""))

known = {option.key: option.help for option in options.options}
Help(
    "Options, as name=value. Those in capitals may be environment variables too.\n"
    + "".join(f"  {name:<29}{text}\n" for name, text in known.items())
    + "Targets besides the default:\n  bundle   one archive per profile, under build/\n  report   build/report.html\n"
)
if unknown := sorted(ARGUMENTS.keys() - known.keys()):
    print(f"scons: *** unknown option {unknown[0]!r}. `scons -h` lists the options.", file=sys.stderr)
    Exit(2)

env = Environment(tools=[scons_tinygrad.generate], variables=options)
env["TINYGRAD_TUNE"], env["TINYGRAD_OPTIMIZE"] = env["tune"], env["optimize"]
env["TINYGRAD_PROFILES"] = {"portable-x86": {"base": "cpu", "arch": "x86_64,x86-64-v3"}}
if env["cache_dir"]:
    CacheDir(os.path.expanduser(env["cache_dir"]))

# A native profile builds in place, where modeld looks. Any other, or each of several, gets a folder of its own.
names = list(dict.fromkeys(name.strip() for name in env["profile"].split(",") if name.strip())) or [""]
built = []
for name in names:
    variant = env.Clone(TINYGRAD_PROFILE=name)
    profile = variant.TinygradProfile()
    folder = profile.name.replace(":", "-")
    apart = {"variant_dir": f"build/{folder}", "duplicate": False} if profile.cross or len(names) > 1 else {}
    artifacts = SConscript("SConscript", exports={"env": variant}, **apart)
    built += artifacts
    if not profile.compile_only:
        Alias("bundle", variant.TinygradBundle(f"build/{folder}.tar", artifacts, extras=Glob("modeld/*.py")))
Alias("report", env.TinygradReport("build/report.html", built))
Default(built)
if GetOption("clean") and not COMMAND_LINE_TARGETS:
    Default("bundle", "report")
