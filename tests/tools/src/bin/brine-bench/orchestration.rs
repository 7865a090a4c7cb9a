//! An orchestration of sequential steps, beside Salt.

use brine_harness::{Fleet, write_tree};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{repeat, timed};
use crate::report::{Baseline, Report, SECONDS, TIMES, Target, median};
use crate::salt::{SALT_DIR_VAR, Salt};

const STEPS: usize = 10;

/// Each kind of step, with its function and its argument.
const KINDS: [(&str, &str, &str); 2] =
    [("functions", "salt.function", "name: test.ping"), ("states", "salt.state", "sls: nothing")];

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    write_tree(&fleet.dir().join("states"), [("nothing.sls", "nothing: test.nop\n")]);
    for (sls, function, argument) in KINDS {
        let step = |n: usize| {
            let after = if n == 0 { String::new() } else { format!(", require: [step{}]", n - 1) };
            format!("step{n}: {{{function}: [tgt: web, {argument}{after}]}}\n")
        };
        fleet.write(&format!("states/{sls}.sls"), String::from_iter((0..STEPS).map(step)));
    }
    let settings = json!({"file_roots": {"base": [fleet.dir().join("states")]}});
    let master = fleet.master("m1", settings.clone());
    let _minion = fleet.minion("web", &[&master], json!({}));
    let describe = |function: &str| format!("{STEPS} sequential `{function}` steps on one minion");
    let brine = KINDS.map(|(sls, function, _)| {
        let seconds = time(sizes.quick_runs, || master.answer(&["state.orchestrate", sls]));
        report.row(&describe(function), &seconds, SECONDS, Target::AtMost(0.3));
        seconds
    });

    let Some(salt) = Salt::start(&fleet, settings, &["web"]) else {
        return report.note(format!("Salt is left out, because `{SALT_DIR_VAR}` is not set."));
    };
    let other =
        KINDS.map(|(sls, ..)| time(sizes.slow_runs, || salt.run(&["state.orchestrate", sls])));
    for ((_, function, _), (brine, other)) in KINDS.iter().zip(brine.iter().zip(&other)) {
        let what = format!("Salt ÷ Brine, for those of `{function}`");
        report.row(&what, &[median(other) / median(brine)], TIMES, Target::AtLeast(50.0));
    }
    for ((_, function, _), (brine, other)) in KINDS.iter().zip(brine.iter().zip(&other)) {
        report.compare_and_chart(Baseline::Salt, &describe(function), SECONDS, brine, other);
    }
}

/// Times whole commands, and checks that every step has succeeded.
fn time(runs: usize, orchestrate: impl Fn() -> Value) -> Vec<f64> {
    let [seconds] = repeat(runs, || {
        let (seconds, answer) = timed(&orchestrate);
        let results = answer["data"].as_object().and_then(|data| data.values().next()?.as_object());
        let results = results.expect("the answer has results").values();
        assert_eq!(results.filter(|result| result["result"] == true).count(), STEPS, "{answer}");
        [seconds]
    });
    seconds
}
