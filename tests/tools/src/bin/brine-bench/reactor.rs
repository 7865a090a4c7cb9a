//! Benchmarks the latency from an event to the return of its reaction.

use std::path::PathBuf;

use brine_harness::{Fleet, Master, wait_for};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{Subscriber, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{Baseline, MS, Report, SECONDS};
use crate::salt::Salt;

const SEND: [&str; 2] = ["event.send", "bench/react"];

/// A reaction that returns the time at which the master received the event.
const REACTION: &str = "
echo:
  local.test.echo:
    - tgt: {{ data['id'] }}
    - args:
      - text: 'at {{ data['_stamp'] }}'
";

const DAY: f64 = 24.0 * 60.0 * 60.0;

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let stopwatch = Stopwatch::new(&fleet);
    let [alone, whole] =
        brine(&fleet, &[fleet.master("m0", stopwatch.settings())], &stopwatch, sizes);
    let what = "An event to the return of its reaction";
    report.row(what, &alone, MS, AtMost(25.0));
    if let Some(salt) = Salt::start(&fleet, stopwatch.settings(), &["a"]) {
        let [seconds] =
            stopwatch.repeat(sizes.slow_runs, || [stopwatch.time(|| drop(salt.call("a", &SEND)))]);
        report.compare_and_chart(Baseline::Salt, what, SECONDS, &alone, &seconds);
    }
    let [cluster, _] = brine(&fleet, &fleet.cluster::<3>(stopwatch.settings()), &stopwatch, sizes);
    report.row("… in a cluster of three", &cluster, MS, Unset);
    report.row("The start of `brine-call event.send` to that return", &whole, MS, Unset);
}

/// Returns two sets of samples: the latency by the master's timestamps, and the time from the start
/// of the command until a subscriber receives the return.
fn brine(fleet: &Fleet, masters: &[Master], stopwatch: &Stopwatch, sizes: &Sizes) -> [Vec<f64>; 2] {
    let minion = fleet.minion("a", &Vec::from_iter(masters), json!({}));
    let returns = Subscriber::new(&masters[0], "salt/job/*/ret/a");
    stopwatch.repeat(sizes.quick_runs, || {
        let mut whole = 0.0;
        let stamped = stopwatch.time(|| {
            (whole, ()) = timed(|| {
                minion.call(&SEND).ok();
                while returns.next_event()["fun"] != "test.echo" {}
            });
        });
        [stamped, whole]
    })
}

/// Measures latency with a second reactor rule, which writes the timestamps of the event and the
/// return to a file. This works the same in Brine and Salt.
struct Stopwatch {
    rules: [PathBuf; 2],
    file: PathBuf,
}

impl Stopwatch {
    fn new(fleet: &Fleet) -> Self {
        let file = fleet.write("stamps", "");
        let note = format!(
            "{{% if data['fun'] == 'test.echo' %}}
note:
  local.cmd.shell:
    - tgt: {{{{ data['id'] }}}}
    - args:
      - cmd: 'echo {{{{ data['return'] }}}} {{{{ data['_stamp'] }}}} >> {}'
{{% endif %}}",
            file.display()
        );
        Self { rules: [fleet.write("react.sls", REACTION), fleet.write("note.sls", note)], file }
    }

    fn settings(&self) -> Value {
        json!({"reactor": [{SEND[1]: [self.rules[0]]}, {"salt/job/*/ret/*": [self.rules[1]]}]})
    }

    /// Repeats `run` after one untimed warm-up.
    fn repeat<const N: usize>(
        &self,
        runs: usize,
        mut run: impl FnMut() -> [f64; N],
    ) -> [Vec<f64>; N] {
        run();
        repeat(runs, run)
    }

    fn time(&self, send: impl FnOnce()) -> f64 {
        std::fs::write(&self.file, "").expect("the file is emptied");
        send();
        let read = || std::fs::read_to_string(&self.file).ok().filter(|it| it.ends_with('\n'));
        let line = wait_for("the reaction to return", read);
        let ["at", event, returned] = Vec::from_iter(line.split_whitespace())[..] else {
            panic!("one event is to cause one run: {line}")
        };
        (time_of_day(returned) - time_of_day(event)).rem_euclid(DAY)
    }
}

fn time_of_day(stamp: &str) -> f64 {
    let time = stamp.split(['T', '+']).nth(1).expect("a stamp has a time");
    time.split(':').fold(0.0, |sum, part| 60.0 * sum + part.parse::<f64>().expect("a number"))
}
