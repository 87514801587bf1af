"""The trained toy follows captions that it never saw, and its LoRA does what it was trained for."""

import numpy as np

from miniatures import scenes, toy

SCENES = scenes.UNSEEN_SCENES[:16]
CAPTIONS = [scene.caption for scene in SCENES]


def test_the_check_accepts_a_drawn_scene_and_no_change_of_one_word():
    random = np.random.default_rng(0)
    for scene in SCENES[:4]:
        pixels = scenes.draw(scene, random)
        assert scenes.shows(pixels, scene.caption)
        wrong = [scene._replace(first_colour=colour) for colour in scenes.COLOURS]
        wrong += [scene._replace(second_shape=shape) for shape in scenes.SHAPES]
        assert not any(scenes.shows(pixels, other.caption) for other in wrong if other != scene)


def test_it_draws_its_captions_and_the_lora_turns_them_pale():
    pipeline = toy.toy()
    dark = toy.generate(pipeline, CAPTIONS, num_inference_steps=8)
    pipeline.load_lora_weights(toy.PALE_LORA.parent, weight_name=toy.PALE_LORA.name)
    pale = toy.generate(pipeline, CAPTIONS, num_inference_steps=8)
    assert np.median(dark) < 90 and np.median(pale) > 170
    for pictures in (dark, pale):
        assert sum(map(scenes.shows, pictures, CAPTIONS)) >= 10
        assert sum(map(scenes.shows, pictures, CAPTIONS[::-1])) <= 1


def test_its_weights_stay_under_3_mb():
    assert 0 < sum(path.stat().st_size for path in toy.WEIGHTS.rglob("*") if path.is_file()) < 3_000_000
