//! Seeded rollouts on a model, which asserts at each action that service and quorum are kept.

mod model;

use brine_runtime::arguments::{bind_named, parse};
use brine_runtime::locked::Locked;
use brine_wire::value::json;
use fastrand::Rng;

use self::model::{Machine, Model, World};
use super::judgement::Judgement;
use super::*;
use crate::inputs::Inputs;
use crate::journal::Verdict;
use crate::step::Execution;

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SIMULATION_SEEDS").map_or(30, |count| count.parse().unwrap())
}

fn settings(more: &Value) -> Result<Settings> {
    let mut given = json!({
        "name": "web", "tgt": "*", "sls": "app", "rollback": "previous", "timeout": 0.5,
        "before": {"tgt": "lb", "fun": "cmd.run", "arg": ["drain $target"]},
        "check": {"fun": "http.query", "arg": ["check"], "retry": {"attempts": 2, "interval": 0}},
        "after": {"tgt": "lb", "fun": "cmd.run", "arg": ["undrain $target"]}
    });
    brine_sls::data::merge(&mut given, more.clone());
    bind_named::<Rollout>("salt.rollout", given.as_object().unwrap())?.settings(None)
}

/// Executes the step over the world's journal. The master stops after `writes`.
fn execute(world: &World, arguments: &Value, writes: Option<usize>) -> (World, Result<Outcome>) {
    let model = Model::new(World { writes_left: writes, ..world.clone() });
    let inputs = Inputs::new(model.clone(), Default::default()).unwrap();
    let step = Step::new(Execution::new(inputs, Some(model.clone())), "web");
    let settings = settings(arguments).unwrap();
    let outcome = Driver::start(&step, "web", &settings).and_then(|mut driver| {
        if arguments["test"] == true { driver.preview() } else { Ok(driver.run()) }
    });
    (model.world.locked().clone(), outcome)
}

fn resume(mut world: World, arguments: &Value) -> (World, Result<Outcome>) {
    world.records.retain(|key, _| key.step.is_empty());
    execute(&world, arguments, None)
}

fn fleet(size: usize, mut machine: impl FnMut(usize) -> Machine) -> World {
    World {
        machines: (0..size).map(|n| (format!("w{n:02}"), machine(n))).collect(),
        ..World::default()
    }
}

fn random_case(seed: u64) -> (World, Value) {
    let mut random = Rng::with_seed(seed);
    let (size, units) = (random.usize(1..10), [0, 0, 3, 5][random.usize(..4)]);
    let faults = ["drain", "app", "unhealthy", "undrain", "previous"];
    let percent = [0, 5, 15][random.usize(..3)];
    let world = fleet(size, |n| Machine {
        rack: random.usize(..3),
        is_unit: n < units,
        is_absent: random.u8(..100) < percent,
        faults: faults.into_iter().filter(|_| random.u8(..100) < percent).collect(),
        ..Machine::default()
    });
    let waves = ["1,10%,50%", "2", "100%", "1,3"][random.usize(..4)];
    let (budget, spread_by) =
        (["0", "1", "40%"][random.usize(..3)], random.bool().then_some("rack"));
    (world, json!({"waves": waves, "max_failures": budget, "spread_by": spread_by}))
}

fn count(machine: &Machine, action: &str) -> usize {
    machine.history.iter().filter(|it| *it == action).count()
}

#[test]
fn a_takeover_at_any_point_changes_nothing_about_a_rollout() {
    let mut rollbacks = 0;
    for seed in seeds() {
        let (start, arguments) = random_case(seed);
        let (end, outcome) = execute(&start, &arguments, Some(usize::MAX));
        let (outcome, writes) = (outcome.unwrap(), usize::MAX - end.writes_left.unwrap());
        let budget = settings(&arguments).unwrap().max_failures.of(start.machines.len());
        let unchanged = end.machines.values().filter(|it| !it.has_change || it.is_drained).count();
        assert_eq!(
            outcome.has_failed(),
            unchanged > budget || unchanged == end.machines.len(),
            "{seed}"
        );
        let is_rolled_back =
            outcome.comment.contains("stopped") && !outcome.comment.contains("in the rollback");
        rollbacks += usize::from(outcome.comment.contains("Rolled back"));
        for (id, machine) in &end.machines {
            assert!(count(machine, "app") <= 1 && count(machine, "previous") <= 1, "{seed} {id}");
            assert!(
                !machine.is_drained || !machine.faults.is_empty(),
                "{seed}: {id} is left drained"
            );
            assert!(!is_rolled_back || !machine.has_change, "{seed}: {id} is not rolled back");
        }
        for crash in 0..writes {
            let (stopped, _) = execute(&start, &arguments, Some(crash));
            let (replayed, again) = execute(&stopped, &arguments, None);
            assert_eq!(
                (&replayed.machines, &again.unwrap()),
                (&end.machines, &outcome),
                "{seed} {crash}"
            );
            assert!(replayed.hold.busy.is_empty());
        }
    }
    assert!(rollbacks >= 3, "only {rollbacks} cases have a rollback");
}

#[test]
fn a_resume_from_any_point_finishes_the_rollout_and_leaves_alone_what_is_done() {
    for seed in seeds() {
        let (start, arguments) = random_case(seed);
        for cancel in (0..).step_by(2) {
            let (mut stopped, _) = execute(&start, &arguments, Some(cancel));
            let is_last = stopped.writes_left != Some(0);
            for machine in stopped.machines.values_mut() {
                machine.is_broken &= !machine.faults.contains("unhealthy");
                (machine.faults, machine.is_absent) = Default::default();
            }
            let (end, outcome) = resume(stopped.clone(), &arguments);
            // A plan of one or two units has none to spare.
            let units = start.machines.values().filter(|it| it.is_unit).count();
            for (id, machine) in end.machines.iter().filter(|(_, it)| !it.is_unit || units > 2) {
                let before = &stopped.machines[id];
                let is_done =
                    before.has_change && !before.is_drained && count(before, "previous") == 0;
                assert!(!is_done || count(machine, "app") == 1, "{seed} {cancel}: {id} again");
                let is_finished = machine.has_change && !machine.is_drained;
                assert!(
                    is_finished || (1..3).contains(&units),
                    "{seed} {cancel} {id}: {outcome:?}"
                );
            }
            if is_last {
                break;
            }
        }
    }
}

#[test]
fn waves_grow_are_spread_and_are_as_the_test_mode_prints_them() {
    let start = fleet(20, |n| Machine { rack: [0, 0, 1, 2][n / 5], ..Machine::default() });
    let mut arguments = json!({"waves": [1, "10%", "40%"], "spread_by": "rack"});
    let (end, _) = execute(&start, &arguments, None);
    assert_eq!(Vec::from_iter(end.waves.iter().map(Vec::len)), [1, 2, 8, 8, 1]);
    for wave in &end.waves[2..4] {
        let in_rack = |rack| wave.iter().filter(|id| start.machines[*id].rack == rack).count();
        assert_eq!([0, 1, 2].map(in_rack), [4, 2, 2]);
    }
    arguments["test"] = true.into();
    let (untouched, preview) = execute(&start, &arguments, None);
    assert_eq!(preview.unwrap().changes["waves"], json!(end.waves));
    assert_eq!(untouched.machines, start.machines);

    let (_, outcome) = execute(&start, &json!({"spread_by": "rak"}), None);
    assert!(outcome.unwrap_err().to_string().contains("No target has the grain `rak`"));
    let (_, outcome) = execute(&start, &json!({"after": {"tgt": "lbb"}}), None);
    assert!(outcome.unwrap_err().to_string().contains("`lbb` of `after` matches nothing"));
}

#[test]
fn a_unit_waits_for_another_rollout_and_stays_up_if_its_plan_needs_it() {
    let mut start = fleet(3, |_| Machine { is_unit: true, ..Machine::default() });
    start.other_hold.busy.insert("w02".parse().unwrap());
    let arguments = json!({"waves": "100%", "max_failures": 1});
    assert_eq!(execute(&start, &arguments, None).0.waves, [["w00"], ["w01"], ["w02"]]);

    start.machines.get_mut("w02").unwrap().is_absent = true;
    let (end, outcome) = execute(&start, &arguments, None);
    assert!(outcome.unwrap().comment.contains("w00: taking it down would cost the plan etcd"));
    assert_eq!(end.machines, start.machines);
}

#[test]
fn a_rollback_that_fails_stops_before_it_takes_every_target_out() {
    let faults = |n| if n == 5 { ["app", "previous"].into() } else { ["previous"].into() };
    let start = fleet(6, |n| Machine { faults: faults(n), ..Machine::default() });
    let (end, outcome) = execute(&start, &json!({"waves": [1, 2]}), None);
    assert!(outcome.unwrap().comment.contains("The rollback stopped too"));
    assert_eq!(end.machines.values().filter(|it| it.is_drained).count(), 2);
}

#[test]
fn a_check_judges_the_value_too() {
    let passes = |function, retcode, value| {
        Judgement::of(Verdict::Returned { retcode, value }, function, true).has_passed()
    };
    for (function, good, bad) in [
        (
            "http.query",
            json!({"body": "ok"}),
            json!({"body": "", "status": 500, "error": "HTTP 500"}),
        ),
        ("http.query", json!({"status": 204}), json!({"status": 503})),
        ("service.status", json!(true), json!(false)),
        ("service.status", json!({"a": true}), json!({"a": true, "b": false})),
        ("cmd.retcode", json!(0), json!(3)),
        ("cmd.run_all", json!({"retcode": 0}), json!({"retcode": 1})),
        (
            "network.connect",
            json!({"result": true, "comment": ""}),
            json!({"result": false, "comment": ""}),
        ),
        ("ps.pgrep", json!([7]), json!(null)),
    ] {
        assert!(passes(function, 0, good.clone()), "{function}");
        assert!(!passes(function, 1, good) && !passes(function, 0, bad), "{function}");
    }
}

#[test]
fn the_id_never_becomes_the_text_of_a_command() {
    let call = |function, words: &[&str]| {
        parse(function, &Vec::from_iter(words.iter().map(|it| it.to_string())))
    };
    for unchanged in [
        call("cmd.run", &["drain $target"]),
        call("cmd.run", &["cmd=drain ${target}"]),
        call("state.single", &["cmd.run", "name=drain $target"]),
        call("test.echo", &["$targets"]),
    ] {
        assert_eq!(placeholder::fill(&unchanged, "a; b").unwrap(), unchanged);
    }
    let query = call("http.query", &["http://$target/${target}x"]);
    assert_eq!(placeholder::fill(&query, "w-1").unwrap(), call("http.query", &["http://w-1/w-1x"]));
    for id in ["a b", "a@b", "-a", "a/../b", "*"] {
        assert!(placeholder::fill(&query, id).is_err(), "{id}");
    }
}

#[test]
fn a_wrong_argument_is_named() {
    for (given, text) in [
        (json!({"waves": [1, 0]}), "cannot have the size 0"),
        (json!({"waves": "150%"}), "argument `waves`"),
        (json!({"max_failures": "few"}), "argument `max_failures`"),
        (json!({"fun": "test.ping"}), "exactly one of"),
        (json!({"check": {"retyr": 1}}), "did you mean `retry`"),
        (json!({"before": {"kwarg": {"python_shell": false}}}), "needs a shell"),
    ] {
        let error = format!("{:#}", settings(&given).err().expect(text));
        assert!(error.contains(text), "{error}");
    }
}
