"""A variable that is meant to cap images or videos, and that nothing reads for this model."""

import pytest

QWEN = "swift sft --model Qwen/Qwen2.5-VL-7B-Instruct"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("MAX_PIXELS=9 swift sft --model OpenGVLab/InternVL3-8B-hf", ["MAX_PIXELS has no effect", "--max_pixels"]),
        ("MAX_NUM=4 swift sft --model m --model_type internvl_hf", ["MAX_NUM has no effect", "--max_pixels"]),
        ("MAX_PIXELS=9 swift sft --model llava-hf/llava-v1.6-mistral-7b-hf", ["MAX_PIXELS has no effect"]),
        ("MAX_PIXELS=9 swift sft --model ZhipuAI/GLM-4.1V-9B-Thinking", ["MAX_PIXELS has no effect"]),
        ("IMAGE_MAX_TOKEN_NUM=9 swift sft --model Kimi-VL-A3B-Instruct", ["IMAGE_MAX_TOKEN_NUM has no effect"]),
        ("MAX_PIXELS=9 swift sft --model mistralai/Mistral-Small-3.1-24B-Instruct-2503", ["MAX_PIXELS has no effect"]),
        ("MAX_NUM=4 swift sft --model MiniCPM-V-2_6", ["MAX_NUM has no effect", "MAX_SLICE_NUMS"]),
        ("FPS_MAX_FRAMES=8 swift sft --model InternVL3-8B", ["FPS_MAX_FRAMES has no effect"]),
        (f"MAX_SLICE_NUMS=4 {QWEN}", ["MAX_SLICE_NUMS has no effect", "Use MAX_PIXELS"]),
        (f"IMAGE_MAX_PIXELS=9 {QWEN}", ["IMAGE_MAX_PIXELS is set", "Use MAX_PIXELS"]),
        (f"IMAGE_RESOLUTION=9 {QWEN}", ["IMAGE_RESOLUTION is set"]),
        (f"VIDEO_MAXLEN=9 {QWEN}", ["VIDEO_MAXLEN is set", "FPS_MAX_FRAMES"]),
        (f"VIDEO_FPS=0.5 {QWEN}", ["VIDEO_FPS is set"]),
        (f"""{QWEN} --model_kwargs '{{"image_max_pixels": 9}}'""", ["IMAGE_MAX_PIXELS is set"]),
        ("MAX_DYNAMIC_PATCH=4 swift sft --model InternVL3-8B", ["MAX_DYNAMIC_PATCH is set", "Use MAX_NUM"]),
    ],
)
def test_it_is_named_and_is_no_cap(work, line, words):
    job = work.job(line)
    (warning,) = job.warnings
    assert [word for word in words if word not in warning] == [], warning
    assert job.settings.max_pixels is None


def test_a_local_config_tells_the_port_of_internvl_from_the_original(work):
    for model_type, control in (("internvl", "--max_pixels"), ("internvl_chat", "MAX_NUM")):
        work.write("m/config.json", {"model_type": model_type, "vision_config": {}})
        assert work.job("swift sft --model m").pixel_control.name == control


@pytest.mark.parametrize(
    "line",
    [
        f"MAX_PIXELS=9 VIDEO_MAX_PIXELS=9 FPS_MAX_FRAMES=8 MIN_PIXELS=1 {QWEN}",
        f"IMAGE_MAX_PIXELS=4096 {QWEN} --max_pixels 4096",
        f"OPENCV_IO_MAX_IMAGE_PIXELS=9 IMAGE=ubuntu MAX_LENGTH=9 {QWEN}",
        "MAX_PIXELS=9 swift sft --model Kwai-Keye/Keye-VL-8B-Preview",
        "MAX_NUM=4 VIDEO_MAX_NUM=1 VIDEO_SEGMENTS=4 swift sft --model InternVL3-8B",
    ],
)
def test_what_is_read_raises_no_warning(work, line):
    assert work.job(line).warnings == ()
