import numpy as np
import pytest
import torch
from scipy import stats
from timm.data.random_erasing import RandomErasing

from lockstep.config.settings import AugmentSettings
from lockstep.data.augment.device_stage import cutout, erase, mix

COUNT, SIZE = 8000, 20
POSITIONS = np.arange(COUNT)


def mixed(**options):
    """Image i is all ones in channel i % 4, so a channel's mean is the share of that image."""
    targets = torch.eye(4).repeat(COUNT // 4, 1)
    return mix(targets[..., None, None].repeat(1, 1, SIZE, SIZE), targets, AugmentSettings(**options), 0, 0, POSITIONS)


@pytest.mark.parametrize("options", [{"mixup": 0.4}, {"cutmix": 1.0}, {"mixup": 1.0, "cutmix": 1.0}, {"ricap": 0.3}])
def test_label_weights_match_the_pixel_areas(options):
    images, targets = mixed(**options)
    torch.testing.assert_close(images.mean((2, 3)), targets)
    torch.testing.assert_close(targets.sum(1), torch.ones(COUNT))
    assert (targets.amax(1) < 1).float().mean() > 0.6


def test_mixup_draws_from_its_beta():
    assert stats.kstest(mixed(mixup=0.4)[1][::4, 0], stats.beta(0.4, 0.4).cdf).pvalue > 0.01


def test_cutmix_areas_are_distributed_as_timms():
    from timm.data.mixup import cutmix_bbox_and_lam

    np.random.seed(0)
    theirs = [cutmix_bbox_and_lam((SIZE, SIZE), np.random.beta(1, 1))[1] for _ in range(COUNT)]
    images, targets = mixed(cutmix=1.0)
    assert images.unique().tolist() == [0, 1]
    assert np.allclose(np.percentile(targets[::4, 0], [25, 50, 75]), np.percentile(theirs, [25, 50, 75]), atol=0.04)


def test_ricap_makes_four_patches_around_a_beta_point():
    images, targets = mixed(ricap=0.3)
    sources = images[::4].argmax(1)
    for source, shares in zip(sources, targets[::4], strict=True):
        if shares.min() > 0:
            assert source[[0, 0, -1, -1], [0, -1, 0, -1]].tolist() == [0, 1, 2, 3]
    assert float((targets[::4, 0] + targets[::4, 2]).var()) == pytest.approx(stats.beta(0.3, 0.3).var(), abs=0.02)


def test_the_chance_of_mixing():
    assert float((mixed(mixup=5.0, mixup_prob=0.3)[1].amax(1) < 1).float().mean()) == pytest.approx(0.3, abs=0.06)


def test_cutout_is_a_clipped_square_with_a_uniform_centre():
    first, second = (cutout(torch.ones(COUNT, 1, SIZE, SIZE), 8, 0, 0, POSITIONS, view)[:, 0] == 0 for view in (0, 1))
    heights, widths = first.any(2).sum(1), first.any(1).sum(1)
    assert torch.equal(first.sum((1, 2)), heights * widths)
    expected = np.mean([min(centre + 4, SIZE) - max(centre - 4, 0) for centre in range(SIZE)])
    assert (int(widths.max()), float(widths.float().mean())) == (8, pytest.approx(expected, abs=0.1))
    assert (first != second).flatten(1).any(1).float().mean() > 0.98


@pytest.mark.parametrize("mode", ["pixel", "const"])
def test_erasing_covers_what_timms_does(mode):
    import random

    random.seed(0)
    ours = torch.full((COUNT, 3, SIZE, SIZE), 9.0)
    theirs = RandomErasing(0.4, mode=mode, device="cpu")(ours.clone())
    erase(ours, AugmentSettings(reprob=0.4, remode=mode), 0, 0, POSITIONS)
    assert float((ours != 9).float().mean()) == pytest.approx(float((theirs != 9).float().mean()), abs=0.008)
    assert float(ours[ours != 9].std()) == pytest.approx(float(theirs[theirs != 9].std()), abs=0.02)


def test_ricap_patches_are_crops_of_the_groups_images():
    images = torch.arange(8 * SIZE * SIZE).float().view(8, 1, SIZE, SIZE)
    patched = mix(images, torch.eye(8), AugmentSettings(ricap=5.0), 0, 0, np.arange(8))[0][:, 0].long()
    for index, image in enumerate(patched):
        sources = image // (SIZE * SIZE)
        assert sources.unique().tolist() == list(range(index // 4 * 4, index // 4 * 4 + 4))
        for source in sources.unique():
            rows, columns = (sources == source).any(1), (sources == source).any(0)
            patch = image[rows][:, columns]
            top, left = divmod(int(patch[0, 0]) % (SIZE * SIZE), SIZE)
            assert torch.equal(patch.float(), images[source, 0, top : top + len(patch), left : left + patch.shape[1]])


@pytest.mark.parametrize("mode", ["pixel", "rand"])
def test_noise_from_the_table_fills_the_same_regions_and_depends_on_the_position_alone(mode):
    def erased(noise, positions):
        images = torch.full((len(positions), 3, SIZE, SIZE), 9.0)
        erase(images, AugmentSettings(reprob=0.5, recount=2, remode=mode, re_noise=noise), 0, 0, positions)
        return images

    table, drawn = erased("table", POSITIONS), erased("image", POSITIONS)
    assert torch.equal(table == 9, drawn == 9)
    assert torch.equal(erased("table", POSITIONS[40:60]), table[40:60])
    assert [len(image.unique()) for image in table[:99]] == [len(image.unique()) for image in drawn[:99]]
    assert stats.kstest(table[table != 9].unique()[::7], stats.norm.cdf).statistic < 0.02
