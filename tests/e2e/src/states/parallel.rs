//! `parallel`

use brine_harness::{Site, spawn_tied, wait_for, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

/// A command that creates the file `own`, and succeeds once the file `other` exists.
fn meets(own: &str, other: &str) -> String {
    format!(
        "name: 'touch {own}; until [ -e {other} ]; do sleep 0.02; done', cwd: @ROOT@, timeout: 60"
    )
}

#[test]
fn parallel_states_overlap_and_requisites_wait_for_their_results() {
    let site = Site::with_master();
    site.set_pillar(&json!({"app": {"port": 1}}));
    site.set_files(&[("t", "{{ pillar.app.port }} {{ salt['test.echo']('called') }}")]);
    // `slow` can end only after `plain` has started, which comes after a state that waits for it.
    let sls = format!(
        "{{% do salt['pillar.get']('app').update(port=2) %}}
slow: {{cmd.run: [{{{}}}, parallel: true]}}
waiter: {{cmd.wait: [name: test -e @ROOT@/plain, parallel: true, watch: [slow]]}}
plain: {{cmd.run: [{{{}}}]}}
after: {{test.succeed_with_changes: [onchanges: [waiter]]}}
broken: {{cmd.run: [name: 'echo >> @ROOT@/tries; false', parallel: true, retry: {{interval: 0}}]}}
blocked: {{test.nop: [parallel: true, require: [broken]]}}
rescue: {{test.succeed_with_changes: [onfail: [blocked]]}}
guarded: {{test.fail_without_changes: [parallel: true, unless: 'true']}}
file: {{file.managed: [name: @ROOT@/f, source: 'salt://t', template: jinja, parallel: true]}}
hears: {{cmd.wait: [name: 'true', listen: [file: file]]}}",
        meets("slow", "plain"),
        meets("plain", "slow"),
    );
    let applied = site.apply(&sls, &[]).assert_summary(
        "slow:changed plain:changed waiter:changed after:changed broken:failed blocked:failed \
         rescue:changed guarded:ok file:changed hears:ok listener_hears:changed",
    );
    let is_parallel = ["slow", "plain"].map(|id| applied.result(id)["__parallel__"] == true);
    assert_eq!(is_parallel, [true, false]);
    assert_eq!([site.read("f"), site.read("tries")].map(Option::unwrap), ["2 called", "\n\n"]);
}

#[test]
fn parallel_states_share_the_runs_accumulators_environment_and_grains() {
    let site = Site::masterless();
    site.set_files(&[("t", "{{ accumulator.items_of_f | join }} {{ grains.colour }}")]);
    let sls = "
items_of_f: {file.accumulated: [filename: @ROOT@/f, text: one, require_in: [file: f], parallel: true]}
WORD: {environ.setenv: [value: two, parallel: true]}
colour: {grains.present: [value: red, parallel: true]}
f: {file.managed: [name: @ROOT@/f, source: 'salt://t', template: jinja, require: [colour], parallel: true]}
add: {cmd.run: [name: echo \" $WORD\" >> @ROOT@/f, require: [f, WORD], parallel: true]}";
    site.apply(sls, &[]).outcome.ok();
    assert_eq!(Vec::from_iter(site.read("f").unwrap().split_whitespace()), ["one", "red", "two"]);
}

#[test]
fn parallel_states_are_bounded_and_failhard_waits_for_those_that_have_started() {
    let mut site = Site::masterless();
    site.minion.configure(json!({"state_max_parallel": 2}));
    let sls = "{% for n in range(6) %}
s{{ n }}:
  cmd.run:
    - name: touch busy{{ n }}; sleep 0.1; ls busy* | wc -l >> counts; rm busy{{ n }}
    - cwd: @ROOT@
    - parallel: true
{% endfor %}";
    assert_eq!(site.apply(sls, &[]).summary().matches(":changed").count(), 6);
    let counts = site.read("counts").unwrap();
    assert!(counts.lines().all(|count| ["1", "2"].contains(&count)), "{counts}");

    let sls = format!(
        "slow: {{cmd.run: [{{{}}}, parallel: true]}}
fatal: {{cmd.run: [name: 'touch @ROOT@/fatal; false', parallel: true, failhard: true]}}
never: {{test.succeed_with_changes: [onfail: [fatal]]}}",
        meets("slow", "fatal"),
    );
    site.apply(&sls, &[]).assert_summary("slow:changed fatal:failed");
}

#[test]
fn an_interrupted_call_kills_every_parallel_command_and_starts_no_more() {
    let site = Site::masterless();
    let sls = "{% for id in 'ab' %}
{{ id }}: {cmd.run: [name: 'echo $$ > @ROOT@/{{ id }}; exec sleep 600', parallel: true]}
{% endfor %}
@ROOT@/later: {file.managed: [parallel: true, onfail: [a]]}";
    site.set_files(&[("main.sls", sls)]);
    let mut call = site.minion.command("brine-call");
    call.args(["--local", "state.apply", "main"]);
    let mut call = spawn_tied(call);
    let pids = ["a", "b"]
        .map(|name| wait_for("a command", || site.read(name).filter(|it| it.ends_with('\n'))));

    let running = site.minion.answer(&["--local", "state.running"]);
    assert!(running[0].as_str().unwrap().contains(&format!("process {}", call.id())), "{running}");
    site.call(&["state.single", "test.nop", "x"]).fails(1, "another state run");
    site.run(&["state.single", "test.nop", "x", "concurrent=True"]).assert_summary("x:ok");

    kill(Pid::from_raw(call.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(call.wait().unwrap().code(), Some(130));
    wait_until("the commands", || pids.iter().all(|pid| crate::functions::has_exited(pid.trim())));
    assert_eq!(site.read("later"), None);
    assert_eq!(site.minion.answer(&["--local", "state.running"]), json!([]));
}
