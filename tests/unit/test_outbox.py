"""What a message says, what the spool keeps, and what reaches a chat service."""

import argparse
import json
import re
import stat

import apprise
import msgspec
import pytest
import requests

from tests.live.inboxes import Webhook
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.install import changes, settings
from watchdogd.commands.options import config_from
from watchdogd.config import DEFAULT_PATH, Config
from watchdogd.config.alert_kinds import KINDS
from watchdogd.config.load import parse
from watchdogd.config.values import Url
from watchdogd.daemon.outbox import sender, spool
from watchdogd.daemon.outbox.delivery import Receipt
from watchdogd.daemon.outbox.messages import alert_of, all_clear, combine
from watchdogd.daemon.outbox.outbox import Pace, is_wanted

SHOUTING = "@everyone <!channel> <@123> [here](https://example.org) <b>*bold*</b>"
CHATS = {
    "discord": f"discord://{'1' * 18}/{'a' * 68}",
    "slack": "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
    "telegram": "tgram://123456789:abcdefg_hijklmnop/12315544",
}


def alert(kind, title="train.py", incident=1, story="It grew."):
    return alert_of(
        kind, story, {"user": "ada", "title": title, "incident": incident, "evidence": "/x", "line": "a.py:7"}
    )


@pytest.mark.parametrize("chat", CHATS)
def test_a_jobs_name_reaches_a_chat_as_text(chat, monkeypatch):
    with Webhook() as inbox:
        inbox.answer = b"ok" if chat == "slack" else b'{"ok": true}'
        request = requests.Session.request
        here = f"http://127.0.0.1:{inbox.port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # These services have fixed hosts, so every request is turned to the test's own server.
        monkeypatch.setattr(
            requests.Session, "request", lambda self, method, url, **rest: request(self, method, here, **rest)
        )
        assert not sender.send(CHATS[chat], combine([alert("refused", SHOUTING, story=SHOUTING)])).error
    (payload,) = inbox.got
    text = json.dumps(payload, ensure_ascii=False)
    assert "everyone" in text and not re.search(r"@everyone|@123|://example", text)
    markup = {"discord": r"(?<!\\)(\*bold|\[here)", "slack": "<!channel|<b>", "telegram": r"<!channel|<b>\*"}
    assert not re.search(markup[chat], text), text


def test_a_folded_message_leads_with_the_worst_and_counts_the_others():
    alerts = [alert("warning"), alert("stopped", incident=2, story="It was ended."), alert("warning", incident=3)]
    message = combine([*alerts, all_clear("There is room.")], dropped=5)
    assert message.title.endswith(": stopped, ada's train.py (+7)") and not message.good_news
    lines = message.body.splitlines()
    assert lines[0] == "It was ended." and lines[3] == "Also: warning, ada's train.py, 2 times (incident 3)."
    assert lines[4].startswith("And 5 more") and lines[5] == "The danger has passed. There is room."
    assert "passed" in combine([*alerts, all_clear("There is room."), alert("orphan")]).body
    assert "passed" not in combine([all_clear("There is room."), *alerts]).body


def test_the_longest_message_fits_discord_and_keeps_its_line_and_advice():
    alerts = [alert(kind, f"{n}{'x' * 999}", 10**6, "y" * 9999) for n in range(9) for kind in KINDS]
    message = combine([*alerts, all_clear("122 GiB of RAM is available.")], dropped=10**6)
    assert len(message.title + message.body) < 2000 and "a.py:7" in message.body and "show 1000000" in message.body


def test_a_full_queue_lets_go_of_the_least_severe():
    queue = spool.Backlog()
    for each in (alert("postmortem"), *(alert("warning", incident=n + 1) for n in range(spool.MAX_WAITING + 1))):
        queue.add(each)
    assert (queue.alerts[0].kind, queue.alerts[1].incident, queue.dropped) == ("postmortem", "3", 2)


def test_a_corrected_url_gets_what_the_wrong_one_missed(tmp_path):
    kept = spool.Spool()
    (good, wrong, right) = map(Url, ("a://1", "b://2", "b://3"))
    kept.follow([good, wrong])
    kept.queues[spool.key_of(wrong)].add(missed := alert("stopped"))
    spool.write(tmp_path, msgspec.json.encode(kept))
    (kept := spool.read(tmp_path)).follow([good, right])
    assert [queue.alerts for queue in kept.queues.values()] == [[], [missed]]


def test_severity_chooses_the_kinds():
    config = Config(**parse(b'notify.severity = "Critical"', "file"))
    assert [kind for kind in KINDS if is_wanted(kind, config)] == ["stopped", "unkillable"]
    assert is_wanted("warning", Config()) and not is_wanted("snapshot", Config())


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ('["hunter2"]', "entry 1 is not a quoted URL"),
        ('["a://b", ["a://hunter2"]]', "entry 2 is not"),
        ('"a://hunter2, b://hunter2"', "several URLs"),
        ("[a://hunter2]", "not valid TOML"),
        (json.dumps(["a://hunter2"] * 17), "the limit is 16"),
    ],
)
def test_a_bad_url_is_named_by_its_place_alone(value, cause):
    with pytest.raises(WatchdogError, match=cause) as caught:
        parse(f"[notify]\nurls = {value}".encode(), "file")
    assert "hunter2" not in str(caught.value)


def test_install_keeps_a_config_with_urls_from_other_users(tmp_path):
    (given := tmp_path / "given").write_text('notify.urls = " a://hunter2 "')
    text, config = settings.choose(given, Config(), None)
    changes.put(installed := tmp_path / "installed", text)
    assert stat.S_IMODE(installed.stat().st_mode) == 0o600
    assert config.notify_urls == (Url("a://hunter2"),) and "hunter2" not in repr(config)


def test_a_url_under_the_wrong_header_is_not_quoted():
    with pytest.raises(WatchdogError, match="urls") as caught:
        parse(b'[[limit]]\nuser = "*"\nsize = "1G"\nurls = ["a://hunter2"]', "file")
    assert "hunter2" not in str(caught.value)


def test_a_post_mortem_is_never_folded():
    queue = spool.Backlog([alert("stopped"), reset := alert("postmortem"), alert("refused")], dropped=2)
    assert queue.next_batch() == ([reset], 0)
    queue.remove([reset], 0)
    assert ([each.kind for each in queue.next_batch()[0]], queue.dropped) == (["stopped", "refused"], 2)


@pytest.mark.parametrize(("topics", "status", "again"), [("a/b", 403, False), ("a/b", 503, True), ("a", 403, True)])
def test_one_barred_recipient_does_not_have_the_others_sent_it_again(topics, status, again, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Webhook() as inbox:
        inbox.status = status
        outcome = sender.send(f"ntfy://127.0.0.1:{inbox.port}/{topics}?mode=private", combine([alert("refused")]))
    assert str(status) in outcome.error and outcome.again == again


def test_a_dry_run_says_that_nothing_was_done():
    made = alert_of("refused", "It would have been refused.", {"user": "7", "name": "_a_b", "dry_run": True})
    assert made.headline == "refused (dry run), user 7's ?a_b" and "did nothing" in made.advice


@pytest.mark.parametrize(("command", "says"), [("status", False), ("completion", False), ("orphans", True)])
def test_users_commands_go_on_beside_a_config_that_is_roots_alone(command, says, monkeypatch, capsys):
    def barred(*_):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(type(DEFAULT_PATH), "open", barred)  # the tests run as root, whom no mode stops
        assert config_from(argparse.Namespace(command=command, config=None)).notify_urls == ()
    assert bool(capsys.readouterr().err) == says


def test_a_stop_that_waits_behind_a_post_mortem_does_not_undo_the_back_off():
    queue = spool.Backlog([stop := alert("stopped"), reset := alert("postmortem")])
    failed = Pace().after(0, Receipt("down", again=True), reset.priority, stop.priority)
    assert [failed.is_due(now, queue, 60) for now in (1, 5)] == [False, True]
    queue.remove([reset], 0)
    assert failed.after(5, Receipt(), reset.priority, stop.priority).is_due(5, queue, 60)


@pytest.fixture
def inbox(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Webhook() as inbox:
        yield inbox


@pytest.mark.parametrize(("most", "whole"), [(160, False), (5000, True)])
def test_a_message_is_cut_to_what_its_service_takes(inbox, monkeypatch, most, whole):
    monkeypatch.setattr(type(apprise.Apprise.instantiate(inbox.url)), "body_maxlen", most)
    message = combine([alert("refused", story="It grew. " * 50)])
    assert sender.send(inbox.url, message) == Receipt()
    (payload,) = inbox.got
    assert payload["message"].startswith("It grew.")
    assert len(payload["message"]) <= most
    assert (payload["message"] == message.body) == whole


@pytest.mark.parametrize(("barred", "has_title"), [(b"It grew", True), (b"train.py", False)])
def test_a_text_that_is_rejected_for_good_leaves_the_queue_as_a_plainer_one(inbox, barred, has_title):
    inbox.barred = barred
    assert sender.send(inbox.url, combine([alert("postmortem")])) == Receipt()
    (payload,) = inbox.got
    assert "rejected an alert's text" in payload["message"]
    assert ("train.py" in payload["title"]) == has_title


@pytest.mark.parametrize("status", [400, 401, 404, 429, 503])
def test_an_alert_is_kept_while_its_url_takes_nothing_at_all(inbox, status):
    inbox.status = status
    outcome = sender.send(inbox.url, combine([alert("postmortem")]))
    assert outcome == Receipt(f"the server answered with HTTP status {status}", again=True)
