"""Files and options that are refused before the model is loaded."""

import os

import onnx
import pytest
from onnx import helper

import trtcmp
from harness.building import build


@pytest.fixture
def refused(tmp_path):
    """The model does not exist, so only a refusal that comes first has this message."""

    def refused(message, **options):
        with pytest.raises(trtcmp.InputError, match=message):
            build(tmp_path / "no-model", tmp_path / "bundle", **{"name": "theirs"} | options)
        assert not (tmp_path / "bundle/manifest.json").exists()

    return refused


@pytest.fixture
def external(modelopt, tmp_path):
    (path := tmp_path / "theirs/model.onnx").parent.mkdir()
    onnx.save(onnx.load(modelopt(None)), path, save_as_external_data=True, location="model.onnx_data")
    return path


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_weights_outside_the_folder(refused, external, tmp_path, way):
    outside = external.with_name("model.onnx_data").rename(tmp_path / "outside")
    external.with_name("link").symlink_to(outside)
    point_at(external, {"parent": "../outside", "absolute": str(outside), "link": "link"}[way])
    refused("outside its folder", onnx={"unet": external})
    with pytest.raises(trtcmp.InputError, match="outside its folder"):
        trtcmp.inspect(external)


def test_weights_that_are_cut_short_or_missing(refused, external):
    os.truncate(data := external.with_name("model.onnx_data"), 5000)
    refused("model.onnx_data is cut short", onnx={"unet": external})
    data.unlink()
    refused("model.onnx_data, which is missing", onnx={"unet": external})


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"ftrt\0\0\xff" * 9]
)
def test_a_file_that_is_no_graph(refused, tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    refused("is not an ONNX graph", onnx={"unet": tmp_path / "m.onnx"})


def test_custom_operators_are_named(refused, modelopt, tmp_path):
    model = onnx.load(modelopt(None))
    model.graph.node.append(helper.make_node("GroupNorm", ["latent"], ["normed"], domain="com.microsoft"))
    onnx.save(model, file := tmp_path / "m.onnx")
    refused("custom operators com.microsoft::GroupNorm", onnx={"unet": file})
    assert "GroupNorm" in trtcmp.inspect(file).variants["m"].components["m"].kernels_reason


def test_options_that_do_not_go_together(refused, modelopt, tmp_path):
    files = {"unet": modelopt(None)}
    refused("needs the new variant's --name", onnx=files, name=None)
    refused("--precision would have no effect", onnx=files, precision="fp8")
    refused("--io would have no effect", io={"x": "sample"})
    refused("--io names samples.*sample", onnx=files, io={"samples": "sample"})
    refused("is a folder", onnx={"unet": tmp_path})
    refused("does not exist", onnx={"unet": tmp_path / "none.onnx"})
    refused("reference", onnx=files, name="reference")
