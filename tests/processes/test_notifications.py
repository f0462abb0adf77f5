import os
import resource

import pytest
from notification_servers import SECRET
from support import build_vector_message, run_cli, wait_until, write_daemon_config


def test_an_outage_alert_is_delivered_despite_a_blocked_webhook_and_sigkill(
    tmp_path, mosquitto, daemons, webhook, mailbox
):
    environment = os.environ | {"SENSORPCA_NOTIFY": f"{webhook.url}?rto=600 {mailbox.url}"}
    config = write_daemon_config(tmp_path, mosquitto.start().url, notify={"digest": None})
    daemon = daemons(config, env=environment).wait_until_listening()
    client = mosquitto.create_client()
    webhook.responses_enabled.clear()
    for index in (0, 1, 2, 3, 12):
        client.send(build_vector_message(index))
    daemon.wait_for_log("Sent an alert to URL 2 (E-Mail)")
    assert "gone quiet" in mailbox.accepted[0].get_body(["plain"]).get_content()

    wait_until(lambda: webhook.request_count)
    client.send(build_vector_message(13))
    daemon.wait_for_summary(read=12)
    assert not webhook.accepted
    daemon.kill()
    webhook.responses_enabled.set()
    wait_until(lambda: webhook.accepted)  # the killed daemon never receives the response
    restarted = daemons(config, env=environment).wait_for_log("Sent an alert to URL 1 (JSON)")
    restarted.stop()
    assert "gone quiet" in webhook.accepted[1]["message"]
    for path in (daemon.log, restarted.log, *daemon.state.iterdir()):
        assert SECRET.encode() not in path.read_bytes()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_sends_one_alert(tmp_path, mosquitto, daemons, webhook):
    environment = os.environ | {"SENSORPCA_NOTIFY": webhook.url}
    config = write_daemon_config(tmp_path, mosquitto.start().url, notify={"digest": None})
    daemon = daemons(config, env=environment).wait_until_listening()
    client = mosquitto.create_client()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    client.send(build_vector_message(0))
    wait_until(lambda: daemon.log.read_text().count("is the disk full?") >= 3)
    daemon.wait_for_log("Sent the storage alert to URL 1")
    assert [(alert["title"], alert["type"]) for alert in webhook.accepted] == [
        ("sensorpca: the disk is full or failing", "failure")
    ]


def test_notify_reports_which_url_failed(webhook, mailbox):
    environment = os.environ | {"SENSORPCA_NOTIFY": f"{webhook.url} {mailbox.url}"}
    webhook.status = 404
    result = run_cli("notify", "--set", "notify.digest=6:30", exit_code=2, env=environment)
    assert result.stdout == "Sent a test message to URL 2 (E-Mail)\n"
    assert result.stderr.endswith("URL 1 (JSON): the server answered with status 404\n")
    assert "each day at 6:30 (UTC)" in mailbox.accepted[0].get_body(["plain"]).get_content()
