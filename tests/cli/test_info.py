import gemmsmith as gs


def test_json_holds_the_threads_devices_and_kernels(command):
    facts = command("info", "--json").json()
    assert facts["threads"] == gs.get_num_threads()
    assert "cpu" in facts["devices"]
    assert facts["kernels"] == [kernel.name for kernel in gs.kernels()]


def test_text_names_every_kernel(command):
    printed = command("info").out
    assert all(kernel.name in printed for kernel in gs.kernels())


def test_an_unknown_device_is_refused(command):
    command("info", "--device", "tpu").assert_refused("tpu")
