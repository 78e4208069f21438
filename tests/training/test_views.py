import itertools

import pytest
import torch
from scipy.stats import chisquare, ks_2samp
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

from kerjepa_core.training import image_ops, views

IDENTITY = views.Augmentation(16, (1.0, 1.0), flip=0, jitter=0, grey=0, blur=0, solarize=0)
ALL_TRANSFORMS = views.Augmentation(12, (0.1, 0.7), 0.5, 0.8, 0.2, 0.5, 0.2, turn=0.5)
EXACT_AND_CHEAP = pytest.mark.parametrize("cheap", [False, True], ids=["exact", "cheap"])


def make_images(n, side=16):
    return torch.rand(n, 3, side, side, generator=torch.manual_seed(0))


def sample_views(images, spec, count=1):
    noise = torch.rand(count, len(images), views.NOISE_WIDTH, generator=torch.manual_seed(1))
    return views.random_views(images, torch.ones(len(images)), noise, spec)


def normalize(x):
    return TF.normalize(x, views.MEAN, views.STD)


@pytest.mark.parametrize("size", [8, 24, 56])
def test_crops_match_torchvision_shrinking_and_enlarging(size):
    boxes = torch.tensor([[0, 0, 40, 40], [3, 11, 17, 29], [30, 2, 10, 7], [5, 5, 1, 2]])
    images = make_images(4, 40)
    expected = [
        TF.resized_crop(x, *box.tolist(), [size, size])
        for x, box in zip(images, boxes, strict=True)
    ]
    torch.testing.assert_close(
        image_ops.resized_crop(images, boxes / 40, size), torch.stack(expected), atol=2e-5, rtol=0
    )


def test_colour_jitter_matches_torchvision_in_every_order():
    order = torch.tensor(list(itertools.permutations(range(4))))
    images = make_images(len(order))
    images[:, :, 0] = images[:, :1, 0]  # grey pixels have no hue
    amounts = torch.tensor([1, 1, 1, 0]) + torch.tensor([0.8, 0.8, 0.8, 0.2]) * (
        2 * torch.rand(24, 4) - 1
    )
    changes = TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue
    actual = image_ops.apply_colour_jitter(images, amounts, order)
    for x, amount, steps, our_value in zip(images, amounts, order, actual, strict=True):
        for step in steps:
            x = changes[step](x, float(amount[step]))
        torch.testing.assert_close(our_value, x, atol=2e-5, rtol=0)


def test_blur_matches_torchvision():
    images, sigmas = make_images(3), [0.1, 0.9, 2.0]
    expected = [TF.gaussian_blur(x, [7, 7], [s, s]) for x, s in zip(images, sigmas, strict=True)]
    torch.testing.assert_close(
        image_ops.gaussian_blur(images, torch.tensor(sigmas)), torch.stack(expected)
    )


@pytest.mark.parametrize(
    "change, reference",
    [
        ("flip", TF.horizontal_flip),
        ("grey", lambda x: TF.rgb_to_grayscale(x, 3)),
        ("solarize", lambda x: TF.solarize(x, 128 / 255)),
    ],
)
@EXACT_AND_CHEAP
def test_transform_with_probability_one_matches_torchvision(change, reference, cheap):
    images = (255 * make_images(5)).byte()
    actual = sample_views(images, IDENTITY._replace(cheap=cheap, **{change: 1.0}))
    torch.testing.assert_close(actual, normalize(reference(images / 255)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", ["flip", "jitter", "grey", "blur", "solarize"])
@EXACT_AND_CHEAP
def test_random_views_samples_each_view_independently(change, cheap):
    image = (255 * make_images(1)).byte()
    sampled = sample_views(image, IDENTITY._replace(cheap=cheap, **{change: 0.3}), count=2000)
    changed = (sampled - normalize(image / 255)).abs().amax((1, 2, 3)) > 1e-4
    # Four standard errors, and the 7% of blurs that are too slight to see.
    assert 0.24 < changed.float().mean() < 0.34


def test_jitter_matches_torchvision_in_distribution():
    image = (255 * make_images(1, 8) * torch.tensor([0.9, 0.5, 0.2])[:, None, None]).byte()
    our_value = sample_views(image, IDENTITY._replace(size=8, jitter=1.0), count=1500)
    jitter = v2.ColorJitter(0.8, 0.8, 0.8, 0.2)
    reference = normalize(torch.cat([jitter(image / 255) for _ in range(1500)]))
    for statistic in (torch.mean, torch.std):
        assert (
            ks_2samp(statistic(our_value, (2, 3)), statistic(reference, (2, 3))).pvalue.min() > 1e-3
        )


@pytest.mark.parametrize("width, area", [(3000, 0.08), (5000, 0.08), (1500, 0.08)])
def test_crop_boxes_match_torchvision_in_distribution(width, area):
    torch.manual_seed(0)
    image, n = torch.empty(0, 3000, width), 1500
    reference = [
        v2.RandomResizedCrop.get_params(image, (area, 1), (3 / 4, 4 / 3)) for _ in range(n)
    ]
    our_value = views.sample_crop_boxes(
        torch.full((n,), width / 3000), torch.rand(n, 22), (area, 1)
    )
    pixels = (our_value * torch.tensor([3000, width, 3000, width])).round()
    assert ks_2samp(pixels // 7, torch.tensor(reference) // 7).pvalue.min() > 1e-3


def test_the_central_view_of_a_wide_image_is_its_middle_square():
    stored = (255 * make_images(1, 32)).byte()
    expected = TF.resized_crop(stored / 255, 0, 8, 32, 16, [16, 16])
    torch.testing.assert_close(
        views.center_views(stored, torch.tensor([2.0]), 16), normalize(expected), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("size", [8, 24, 56])
def test_nearest_crops_match_torch_shrinking_enlarging_and_mirrored(size):
    # Odd sides keep every sample off the border between two pixels.
    boxes = torch.tensor([[0, 0, 39, 31], [3, 11, 17, 19], [31, 25, 9, 7], [5, 5, 1, 3]])
    images, mirrored = (
        (255 * make_images(2, 40)[..., :32]).byte(),
        torch.tensor([0, 1, 1, 0]).bool(),
    )
    fractions = boxes / torch.tensor([40, 32, 40, 32])
    actual = image_ops.crop_nearest(images, fractions, size, mirrored=mirrored)
    for index, box in enumerate(boxes):
        crop = TF.crop(images[index % 2], *box.tolist())[None] / 255
        expected = F.interpolate(crop, size, mode="nearest-exact")[0]
        torch.testing.assert_close(
            actual[index], expected.flip(-1) if mirrored[index] else expected
        )


def test_recolouring_matches_torchvision_where_nothing_is_clamped():
    images = 0.3 + 0.3 * make_images(3)
    amounts = torch.tensor([[1.3, 0.6, 1.2, 0], [0.5, 1.4, 0.3, 0], [0.8, 0.7, 1.4, 0]])
    grey = torch.tensor([False, False, True])
    actual = image_ops.apply_affine_jitter(images, amounts, grey=grey)
    for x, amount, greyed, our_value in zip(images, amounts.tolist(), grey, actual, strict=True):
        x = TF.adjust_contrast(TF.adjust_brightness(x, amount[0]), amount[1])
        x = TF.adjust_saturation(x, amount[2])
        x = TF.rgb_to_grayscale(x, 3) if greyed else x
        torch.testing.assert_close(our_value, x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("turns", [1 / 3, -1 / 3, 1 / 2])
def test_recolouring_turns_the_hue_as_torchvision_does_but_keeps_the_grey(turns):
    images = 0.4 + 0.2 * make_images(1)
    our_value = image_ops.apply_affine_jitter(
        images, torch.tensor([[1, 1, 1, turns]]), grey=torch.tensor([False])
    )
    reference = TF.adjust_hue(images, turns)  # at these angles it moves colours in straight lines
    reference += TF.rgb_to_grayscale(images) - TF.rgb_to_grayscale(reference)
    torch.testing.assert_close(
        our_value, reference, atol=2e-4, rtol=0
    )  # the grey weights sum to 0.9999


@EXACT_AND_CHEAP
def test_strength_bounds_the_jitter(cheap):
    image = torch.full((1, 3, 4, 4), 102, dtype=torch.uint8)  # only brightness moves a flat grey
    spec = IDENTITY._replace(
        size=4, jitter=1, jitter_strength=0.3, cheap=cheap, mean=(0,) * 3, std=(0.4,) * 3
    )
    low, high = sample_views(image, spec, count=2000).aminmax()
    assert (low.item(), high.item()) == pytest.approx((0.7, 1.3), abs=0.005)


@EXACT_AND_CHEAP
def test_dihedral_transform_is_uniform_and_independent_of_greyscale(cheap):
    image = (255 * make_images(1, 4)).byte()
    sampled = sample_views(
        image, IDENTITY._replace(size=4, turn=0.6, grey=0.5, cheap=cheap), count=4000
    )
    symmetries = [x.rot90(k, (2, 3)) / 255 for x in (image, image.flip(3)) for k in range(4)]
    outcomes = torch.cat(symmetries + [TF.rgb_to_grayscale(x, 3) for x in symmetries])
    distances, nearest = (sampled[:, None] - normalize(outcomes)).abs().amax((2, 3, 4)).min(1)
    assert distances.max() < 1e-4
    expected = [2000 * (0.6 / 8 + 0.4 * (k == 0)) for k in range(8)] * 2
    assert chisquare(nearest.bincount(minlength=16), expected).pvalue > 1e-3


@EXACT_AND_CHEAP
def test_views_take_a_pretrained_models_mean_and_std(cheap):
    images, mean, std = (255 * make_images(3)).byte(), (0.1, 0.5, 0.7), (0.5, 1.0, 0.3)
    expected = TF.normalize(images / 255, mean, std)
    sampled = sample_views(images, IDENTITY._replace(cheap=cheap, mean=mean, std=std))
    torch.testing.assert_close(sampled, expected)
    torch.testing.assert_close(views.center_views(images, torch.ones(3), 16, mean, std), expected)


@EXACT_AND_CHEAP
def test_a_view_depends_only_on_its_own_image_and_noise(cheap):
    images, aspects = (255 * make_images(5)).byte(), torch.linspace(0.5, 2, 5)
    noise, spec = torch.rand(3, 5, views.NOISE_WIDTH), ALL_TRANSFORMS._replace(cheap=cheap)
    together = views.random_views(images, aspects, noise, spec).unflatten(0, (3, 5))
    alone = views.random_views(images[3:4], aspects[3:4], noise[1:2, 3:4], spec)
    torch.testing.assert_close(alone[0], together[1, 3])


@EXACT_AND_CHEAP
def test_random_views_never_synchronizes_with_the_device(cheap):
    with torch.device("meta"):  # its tensors have shapes and no values
        inputs = (
            torch.empty(5, 3, 16, 16).byte(),
            torch.empty(5),
            torch.empty(2, 5, views.NOISE_WIDTH),
        )
    assert views.random_views(*inputs, ALL_TRANSFORMS._replace(cheap=cheap)).shape == (
        10,
        3,
        12,
        12,
    )


@pytest.mark.parametrize("change", ["flip", "jitter", "grey", "blur", "solarize", "turn"])
def test_transform_with_probability_zero_is_skipped(change):
    def count_operations(probability):
        calls = []

        class Recorder(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                calls.append(function)
                return function(*args, **(kwargs or {}))

        with Recorder():
            sample_views((255 * make_images(2)).byte(), IDENTITY._replace(**{change: probability}))
        return len(calls)

    assert count_operations(0) < count_operations(0.5)


@pytest.mark.parametrize("aspect", [1 / 20, 1 / 3, 2.5, 3, 50])
def test_crops_of_a_very_wide_or_tall_image_differ_and_cover_it(aspect):
    noise = torch.rand(2000, 22, generator=torch.manual_seed(0))
    boxes = views.sample_crop_boxes(torch.full((2000,), aspect), noise, (0.5, 1))
    starts, sides = boxes[:, :2], boxes[:, 2:]
    shapes = aspect * sides[:, 1] / sides[:, 0]
    assert len(boxes.unique(dim=0)) == 2000
    assert 0.749 < shapes.min() <= shapes.max() < 1.334
    assert 0 <= starts.amin(0).min() <= starts.amin(0).max() < 0.01
    assert 0.99 < (starts + sides).amax(0).min() <= (starts + sides).max() <= 1 + 1e-6
