import subprocess
import sys

import pytest


@pytest.mark.parametrize(("folder", "is_given"), [("/cache", True), ("gs://b/cache", False), ("s3://b/cache", False)])
def test_xla_itself_is_given_no_path_in_a_bucket(folder, is_given):
    program = f"""if True:
        from jax._src import compiler
        from tpu_jobs.staging import keep_compilations_in
        keep_compilations_in({folder!r})
        options = compiler.get_compile_options(1, 1)
        print(options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (folder in done.stdout) == is_given
