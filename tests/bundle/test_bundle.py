import json
import shutil
from pathlib import Path

import onnx
import pytest

import trtcmp
from miniatures import unets
from trtcmp import InputError
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.graph.files import load_graph


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built(unets.ddpm, precision="int8", recipe="stock"), tmp_path / "moved here")


def edit_manifest(bundle, old, new):
    text = (bundle / "manifest.json").read_text()
    assert old in text
    (bundle / "manifest.json").write_text(text.replace(old, new))


def test_a_format_1_manifest_keeps_its_controlnets_in_order(tmp_path):
    stored = json.loads(Path(__file__).with_name("format-1.json").read_text())
    first, *more = ({"model": name, "kind": "folder", "revision": None, "digest": name} for name in "abc")
    stored["source"] |= {"controlnet": first, "more_controlnets": more}
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    source = open_bundle(tmp_path).manifest.source
    assert [(name, net.model) for name, net in source.controlnets.items()] == [
        ("controlnet", "a"),
        ("controlnet_2", "b"),
        ("controlnet_3", "c"),
    ]
    assert not source.fingerprint.known
    del stored["variants"]["int8"]["components"]
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="is damaged"):
        open_bundle(tmp_path)


def test_the_layout_is_the_documented_one(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    unet = manifest["variants"]["int8"]["components"]["unet"]
    assert (manifest["format_version"], unet["onnx"], unet["plan"]) == (2, "int8/unet.onnx", "int8/unet.plan")
    on_disk = {str(path.relative_to(bundle)) for path in bundle.glob("[!.]*/*")}
    assert on_disk == manifest["files"].keys()
    assert {Path(name).suffix for name in on_disk} == {".onnx", ".data", ".plan", ".safetensors"}


@pytest.mark.parametrize("name", ["int8/unet.onnx", "reference/unet.onnx.data", "controls/unet.safetensors"])
@pytest.mark.parametrize(
    ("damage", "word"), [(lambda data: data[:-9], "truncated"), (lambda data: data[:-1] + b"?", "altered")]
)
def test_a_damaged_file_is_named(bundle, tmp_path, name, damage, word):
    (bundle / name).write_bytes(damage((bundle / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name} is {word}"):
        trtcmp.compare(bundle, tmp_path / "run", samples=1, runtime="onnxruntime")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 2', '"format_version": 3', "newer format 3"),
        ('"parent": "reference"', '"parent": "int8"', "does not descend from the reference"),
        ('"format_version": 2', '"format_version": ', "is damaged"),
        ('"variants"', '"varaints"', "is damaged"),
        ('"reference": {', '"other": {', "is damaged"),
        ('"int8": {', '"../int8": {', "is damaged"),
        ('"int8/unet.onnx"', '"../unet.onnx"', "outside the bundle"),
        ('"int8/unet.plan"', '"/unet.plan"', "outside the bundle"),
    ],
)
def test_a_damaged_manifest_is_named(bundle, old, new, message):
    edit_manifest(bundle, old, new)
    with pytest.raises(InputError, match=message):
        open_bundle(bundle)


def test_a_link_cannot_lead_out_of_the_bundle(bundle, tmp_path):
    (bundle / "int8").rename(tmp_path / "elsewhere")
    (bundle / "int8").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="outside the bundle"):
        open_bundle(bundle)


@pytest.mark.parametrize("holder", ["initializer", "attribute"])
def test_external_data_cannot_leave_the_bundle(bundle, holder):
    path = bundle / "int8/unet.onnx"
    model = onnx.load(path, load_external_data=False)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    if holder == "attribute":
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["smuggled"], value=tensor))
        tensor = model.graph.node[-1].attribute[0].t
    next(entry for entry in tensor.external_data if entry.key == "location").value = "../../other.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its own data file"):
        load_graph(path)
