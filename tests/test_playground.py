"""The page at /, in headless Chromium."""

import json
import re
import shutil
import subprocess

import pytest
from conftest import ROOT, mkml, require, serving, until
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"> <b>bold</b>'
REWARD_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
# A reply then has all its tokens, and no two are alike.
SETTINGS = {"best_of": 3, "max_output_tokens": 6, "temperature": 0.8, "stopping_words": []}


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program, "Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


@pytest.fixture(scope="module")
def submission(checkpoint, tmp_path_factory):
    file = tmp_path_factory.mktemp("playground") / "tiny.json"
    file.write_text(json.dumps({"model_repo": str(checkpoint), "profile": "s0", "generation_params": SETTINGS}))
    return file


@pytest.fixture(scope="module")
def tiny(submission):
    with serving("--submission", submission) as server:
        yield server


def say(page, text):
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")


def chat(page, text):
    """Says it, and returns the answer once the page shows it."""
    with page.expect_response("**/chat") as response:
        say(page, text)
    expect(button(page, "Stop")).to_be_hidden()
    return response.value.json()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_role("form", name="Settings").get_by_label(re.compile(f"^{label}\\b(?! template)"))


def history(page):
    return page.locator("#history .text").all_text_contents()


def hold(page):
    """Requests to /chat wait in the returned list, until the test lets them go on."""
    held = []
    page.route("**/chat", lambda route: held.append(route))
    return held


def first_of(page, held):
    return until(lambda: page.wait_for_timeout(10) or (held and held.pop()), "the request")


def test_a_chat_shows_every_candidate_and_keeps_markup_as_text(page, tiny):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(tiny.url)
    field(page, "Best of").fill("4")
    field(page, "Bot").fill("<i>Bot</i>")
    answer = chat(page, MARKUP)
    candidates = page.locator("#candidates button")
    expect(candidates).to_have_count(4)
    expect(page.locator("#model-input")).to_contain_text(f"You: {MARKUP}\n<i>Bot</i>:")
    expect(page.locator("#timing")).to_contain_text("Prefill")

    candidates.nth(2).click()
    assert history(page) == [MARKUP, answer["candidates"][2]["text"]]
    assert page.locator("img, b, i").count() == 0 and page.title() == "mkml playground"
    assert all(url.startswith(tiny.url) for url in requested)


def test_a_real_reward_model_ranks_and_shows_its_context(page, submission):
    with serving("--submission", submission, "--reward-model", REWARD_MODEL) as server:
        page.goto(server.url)
        answer = chat(page, "Is the lamp lit?")
        expect(page.locator("#ranking")).to_contain_text("ranked by the reward model")
        scores = [float(score) for score in page.locator("#candidates .score").all_text_contents()]
        assert scores == pytest.approx([candidate["score"] for candidate in answer["candidates"]], abs=0.006)
        page.get_by_text("Reward model's context").click()
        expect(page.locator("#reward-input")).to_contain_text("You: Is the lamp lit?")


def test_a_reload_keeps_the_persona_the_settings_the_chat_and_the_draft(page, tiny):
    page.goto(tiny.url)
    field(page, "Memory").fill("She counts ships.")
    field(page, "Top k").fill("7")
    chat(page, "Hello")
    page.locator("#candidates button").nth(1).click()
    page.get_by_label("Your message").fill("And then")
    before = history(page)
    page.reload()
    expect(field(page, "Memory")).to_have_value("She counts ships.")
    expect(field(page, "Top k")).to_have_value("7")
    expect(page.get_by_label("Your message")).to_have_value("And then")
    expect(page.locator("#candidates button").nth(1)).to_have_attribute("aria-pressed", "true")
    assert history(page) == before

    # A message that is under way is not lost either.
    hold(page)
    say(page, "Under way")
    page.reload()
    expect(page.get_by_label("Your message")).to_have_value("Under way")
    assert history(page) == before
    button(page, "Retry").click()
    assert history(page) == [*before, "Under way", "…"]


def test_the_servers_values_show_and_the_edited_ones_are_exported(page, tiny, tmp_path):
    page.goto(tiny.url)
    expect(field(page, "Temperature")).to_have_attribute("placeholder", "0.8")
    page.get_by_text("Formatter").click()
    template = page.get_by_label("User template")
    template.focus()
    expect(template).to_have_value(r"{user_name}: {message}\n")
    template.fill(r"[{user_name}] {message}\n")
    page.get_by_label("Scene template").fill('""')
    field(page, "Top p").fill("0.9")
    field(page, "Seed").fill("5")
    answer = chat(page, "It's $HOME `now`")
    assert answer["model_input"].endswith("####\n[You] It's $HOME `now`\nYsolde:")

    button(page, "curl command").click()
    expect(page.locator("#exported")).to_contain_text("curl")
    command = page.locator("#exported").text_content()
    assert json.loads(subprocess.check_output(command, shell=True))["candidates"] == answer["candidates"]

    with page.expect_download() as download:
        button(page, "Submission file").click()
    download.value.save_as(file := tmp_path / "submission.json")
    record = json.loads(mkml("submit", file, "--store", tmp_path, "--no-profile", "--no-eval", "--json").stdout)
    submitted = record["submission"]
    assert record["stress"]["passed"] and submitted["profile"] == "s0"
    assert submitted["generation_params"].items() >= (SETTINGS | {"top_p": 0.9}).items()
    assert (
        submitted["formatter"].items() >= {"user_template": "[{user_name}] {message}\n", "prompt_template": ""}.items()
    )


def test_notes_and_the_shaping_settings_reach_the_reply(page, tiny):
    page.goto(tiny.url)
    page.get_by_text("Notes", exact=True).click()
    field(page, "Lore").fill("The lamp burns whale oil.")
    field(page, "Author's note").fill("Be brief.")
    field(page, "Messages after it").fill("0")
    page.get_by_text("Shaping").click()
    expect(field(page, "DRY base")).to_have_attribute("placeholder", "1.75")
    field(page, "Banned strings").fill('["NO"]')
    field(page, "Structured output").fill('{"regex": "(yes"}')
    say(page, "Lit?")
    expect(field(page, "Structured output")).to_have_attribute("aria-invalid", "true")
    field(page, "Structured output").fill('{"choice": ["yes", "no"]}')
    answer = chat(page, "Lit?")
    assert answer["model_input"].endswith("<START>\nThe lamp burns whale oil.\nYou: Lit?\nBe brief.\nYsolde:")
    assert [candidate["text"] for candidate in answer["candidates"]] == ["yes"] * 3


def test_a_fine_tune_can_be_chosen_and_no_other_answers_once_it_has_gone(page):
    modules = ["--enable-lora", "--lora-modules", "<b>one</b>=random:4"]
    with serving(ROOT / "models/tiny", "--random-weights", *modules) as server:
        page.goto(server.url)
        field(page, "Reply tokens").fill("2")
        page.get_by_label("Model", exact=True).select_option("<b>one</b>")
        assert chat(page, "Hello")["model_name"] == "<b>one</b>"

        server.post("/v1/unload_lora_adapter", lora_name="<b>one</b>")
        server.post("/v1/load_lora_adapter", lora_name="two", lora_path="random:4")
        say(page, "Still there?")
        expect(page.get_by_role("alert")).to_contain_text("is not served here")
        expect(page.locator("#chooser option")).to_have_text(["tiny", "two", "<b>one</b>"])
        expect(page.locator("#chooser")).to_have_value("<b>one</b>")


def test_a_blind_vote_names_the_models_only_afterwards_and_is_logged(page, tmp_path):
    flags = ["--lora-modules", "left=random:4", "right=random:4", "--battle-log", tmp_path / "votes.jsonl"]
    with serving(ROOT / "models/tiny", "--random-weights", *flags) as server:
        page.goto(server.url)
        field(page, "Reply tokens").fill("4")
        page.get_by_label("Model", exact=True).select_option("left")
        page.get_by_label("Compare blindly with").select_option("right")
        say(page, "Hello")
        replies = page.locator("#replies button")
        expect(replies).to_have_count(2)
        page.reload()
        expect(replies).to_have_count(2)
        assert not re.search("left|right", page.locator("main").inner_text() + page.locator("aside").inner_text())

        expect(replies.nth(1).locator(".cut")).to_be_visible()
        chosen = replies.nth(1).locator(".text").text_content()
        replies.nth(1).click()
        expect(page.locator("#notice")).to_contain_text("You chose")
        vote = json.loads((tmp_path / "votes.jsonl").read_text())
        expect(page.locator("#notice")).to_have_text(f"You chose {vote['winner']} over {vote['loser']}.")
        assert history(page) == ["Hello", chosen]


def test_retry_after_a_failed_send_sends_it_again_and_keeps_the_picked_reply(page, tiny):
    page.goto(tiny.url)
    picked = chat(page, "One")["candidates"][2]["text"]
    page.locator("#candidates button").nth(2).click()
    page.route("**/chat", lambda route: route.abort(), times=1)
    say(page, "Two")
    expect(page.get_by_role("alert")).to_be_visible()
    button(page, "Retry").click()
    expect(page.locator("#model-input")).to_contain_text("You: Two")
    assert history(page)[:3] == ["One", picked, "Two"] and page.get_by_label("Your message").input_value() == ""

    # After a reply, it asks for another.
    with page.expect_request("**/chat") as request:
        button(page, "Retry").click()
    assert [turn["message"] for turn in request.value.post_data_json["chat_history"]] == ["One", picked, "Two"]


def test_a_pending_request_fixes_the_history_and_can_be_stopped_and_clear_can_be_undone(page, tiny):
    page.goto(tiny.url)
    chat(page, "One")
    before = history(page)
    held = hold(page)
    say(page, "Two")
    first_of(page, held)
    expect(page.locator("#candidates button").nth(1)).to_be_disabled()
    button(page, "Stop").click()
    expect(page.get_by_label("Your message")).to_have_value("Two")
    expect(page.get_by_role("alert")).to_be_hidden()
    assert history(page) == before

    button(page, "Clear").click()
    assert history(page) == [] and page.locator("#candidates button").count() == 0
    button(page, "Undo").click()
    assert history(page) == before and page.locator("#candidates button").count() == 3


def test_a_cut_off_answer_and_a_stopped_server_are_named(page, submission):
    with serving("--submission", submission) as server:
        page.goto(server.url)
        page.route("**/chat", lambda route: route.fulfill(body='{"model_output": "Hal'), times=1)
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("cut off")
        assert history(page) == []
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer. It may have stopped")
    expect(page.get_by_label("Your message")).to_have_value("Hello")


def test_an_error_marks_the_pages_own_field(page, tiny):
    page.goto(tiny.url)
    page.get_by_text("Formatter").click()
    for label, value, message in [
        ("Best of", "999", "Best of must be from 1 to"),
        ("Prompt tokens", "2", "Prompt tokens leaves 2 tokens"),
        ("Stop words", "END", "Stop words must be a JSON list"),
        ("Seed", "1.5", "Seed is not valid"),
        ("Seed", str(2**64), "Seed is not valid"),
        ("Bot template", "{memory}", "Bot template has {memory}"),
    ]:
        field(page, label).fill(value)
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator("[aria-invalid]")).to_have_value(value)
        field(page, label).fill("")


def test_a_missing_key_takes_the_user_to_its_field_and_is_never_stored(page, submission):
    with serving("--submission", submission, "--api-key=sesame") as server:
        page.goto(server.url)
        expect(page.get_by_label("API key")).to_be_focused()
        say(page, "Hello")
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        page.keyboard.type("sesame")
        button(page, "Send").click()
        expect(page.locator("#history li")).to_have_count(2)
        expect(page.locator("#candidates button")).to_have_count(3)
        button(page, "curl command").click()
        expect(page.locator("#exported")).to_contain_text("Bearer $MKML_API_KEY")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_cut_prompt_a_cut_reply_and_a_shared_name_are_said(page, tiny):
    page.goto(tiny.url)
    field(page, "Seed").fill("1")
    assert chat(page, "Hello")["candidates"][0]["finish_reason"] == "length"
    expect(page.locator("#notice")).to_have_text("The reply was cut at Reply tokens.")
    field(page, "Prompt tokens").fill("100")
    chat(page, "Hello")
    expect(page.locator("#notice")).to_contain_text("The prompt was cut")
    expect(page.get_by_text("share a name")).to_be_hidden()
    field(page, "User").fill("Ysolde")
    expect(page.get_by_text("share a name")).to_be_visible()


def test_a_seed_above_2_to_the_53_reaches_the_server_as_it_is(page, tiny):
    page.goto(tiny.url)
    field(page, "Seed").fill(str(2**64 - 1))
    with page.expect_request("**/chat") as request:
        assert chat(page, "Hello")["candidates"]
    assert json.loads(request.value.post_data)["seed"] == 2**64 - 1


def test_on_a_phone_an_arriving_reply_leaves_the_page_at_the_field_being_edited(page, tiny):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(tiny.url)
    held = hold(page)
    say(page, "Hello")
    field(page, "Top k").click()
    first_of(page, held).continue_()
    expect(page.locator("#candidates button")).to_have_count(3)
    expect(field(page, "Top k")).to_be_focused()
    expect(field(page, "Top k")).to_be_in_viewport()


def test_the_laptops_formatter_has_no_turn_for_an_empty_scene(page, checkpoint):
    with serving(checkpoint, "--submission", ROOT / "models/laptop.json") as server:
        page.goto(server.url)
        assert "<|im_start|>user\nA storm" in chat(page, "Hello")["model_input"]
        field(page, "Scene").fill("")
        assert "lets on.<|im_end|>\n<|im_start|>user\nYou: Hello" in chat(page, "Again")["model_input"]


@pytest.fixture(scope="module")
def arena(tmp_path_factory):
    log = tmp_path_factory.mktemp("arena") / "votes.jsonl"
    flags = ["--lora-modules", "left=random:4", "right=random:4", "--battle-log", log]
    with serving(ROOT / "models/tiny", "--random-weights", *flags) as server:
        server.votes = lambda: [json.loads(line) for line in log.read_text().splitlines()]
        yield server


def open_ballot(page, server, reply_tokens=6):
    page.goto(server.url)
    field(page, "Reply tokens").fill(str(reply_tokens))
    field(page, "Seed").fill("1")
    page.get_by_label("Model", exact=True).select_option("left")
    signed = [candidate["text"] for candidate in chat(page, "Hello")["candidates"]]
    page.get_by_label("Compare blindly with").select_option("right")
    button(page, "Retry").click()
    expect(page.locator("#replies button")).to_have_count(2)
    return page.locator("#replies button"), signed


def test_a_ballot_never_repeats_a_reply_whose_author_was_shown(page, arena):
    replies, signed = open_ballot(page, arena)
    assert not set(replies.locator(".text").all_text_contents()) & set(signed)
    assert "left" not in page.locator("aside").inner_text()

    field(page, "Temperature").fill("0")
    with page.expect_response("**/battle"):
        button(page, "Retry").click()
    button(page, "They are as good").click()
    expect(page.locator("#notice")).to_contain_text("a tie between")
    assert arena.votes()[-1]["tie"]
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_contain_text("would not be blind")


@pytest.mark.parametrize(("second", "told"), [(0, "You chose"), (1, "Your first choice had arrived")])
def test_a_vote_whose_answer_was_lost_counts_once_and_the_page_says_so(page, arena, second, told):
    replies, _ = open_ballot(page, arena)
    page.route("**/vote", lambda route: route.fetch() and route.abort(), times=1)
    replies.nth(0).click()
    expect(page.get_by_role("alert")).to_contain_text("never counts twice")
    votes = arena.votes()
    replies.nth(second).click()
    expect(page.locator("#notice")).to_contain_text(told)
    assert arena.votes() == votes and votes[-1]["winner_place"] == 0
    expect(page.get_by_label("Your message")).to_be_focused()


def test_each_tab_keeps_its_own_persona_and_chat(page, tiny):
    page.goto(tiny.url)
    chat(page, "One")
    other = page.context.new_page()
    other.goto(tiny.url)
    assert history(other) == history(page)
    field(other, "Bot").fill("Rook")
    button(other, "Clear").click()
    page.reload()
    assert history(page)[0] == "One" and field(page, "Bot").input_value() == "Ysolde"
    other.reload()
    assert history(other) == [] and field(other, "Bot").input_value() == "Rook"


def test_a_double_click_neither_stops_nor_undoes_and_a_pick_keeps_the_focus(page, tiny):
    page.goto(tiny.url)
    held = hold(page)
    page.get_by_label("Your message").fill("One")
    button(page, "Send").dblclick()
    first_of(page, held).continue_()
    candidates = page.locator("#candidates button")
    expect(candidates).to_have_count(3)
    candidates.nth(1).press("Enter")
    expect(candidates.nth(1)).to_be_focused()
    button(page, "Clear").dblclick()
    assert history(page) == []


def test_on_a_phone_errors_are_in_view_and_a_ballot_leaves_room_for_the_conversation(page, arena):
    page.set_viewport_size({"width": 390, "height": 700})
    open_ballot(page, arena, reply_tokens=200)
    assert page.locator("#history").bounding_box()["height"] > 200
    field(page, "Repetition penalty").fill("0")
    button(page, "Retry").click()
    expect(page.locator("#field-error")).to_contain_text("Repetition penalty")
    expect(page.locator("#field-error")).to_be_in_viewport()
    field(page, "Repetition penalty").fill("")
    page.route("**/v1/models", lambda route: route.abort())
    button(page, "Submission file").click()
    expect(page.get_by_role("alert")).to_be_in_viewport()


def test_the_curl_command_has_a_ballots_turns_follows_edits_and_can_be_copied(page, arena):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_ballot(page, arena)
    button(page, "curl command").click()
    expect(page.locator("#exported")).to_contain_text('"message":"Hello"')
    field(page, "Bot").fill("Rook")
    expect(page.locator("#exported")).to_contain_text('"bot_name":"Rook"')
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert len(json.loads(subprocess.check_output(command, shell=True))["replies"]) == 2


def test_settings_that_the_server_refuses_are_not_exported(page, tiny):
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    page.goto(tiny.url)
    field(page, "Best of").fill("9999")
    button(page, "Submission file").click()
    expect(page.get_by_role("alert")).to_contain_text("Best of")
    assert not downloads


def test_the_word_that_the_model_is_loading_goes_once_it_has_loaded(page, tiny):
    loading = {"error": {"message": "the model is loading"}}
    page.route("**/v1/models", lambda route: route.fulfill(status=503, json=loading), times=2)
    page.goto(tiny.url)
    expect(page.get_by_role("alert")).to_have_text("the model is loading")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(field(page, "Temperature")).to_have_attribute("placeholder", "0.8")
