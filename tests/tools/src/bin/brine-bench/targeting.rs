//! Benchmarks target resolution, timing whole commands.

use brine_harness::standard_resource::{Ids, Resource, resources};
use brine_harness::{Fleet, Master, Outcome};
use serde_json::json;

use crate::Sizes;
use crate::inventory::Inventory;
use crate::load::Load;
use crate::load_minion::Workload;
use crate::measure::{assert_same, files, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{COUNT, MS, Report, SECONDS, format_number};

/// A target, with the ids that it must select.
pub(crate) struct Query {
    pub(crate) name: &'static str,
    pub(crate) target: String,
    target_ms: f64,
    pub(crate) expected: Vec<String>,
}

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let kinds =
        [(Ids::Sequential, "sequential"), (Ids::Shuffled, "shuffled"), (Ids::Uuid, "UUID-like")];
    for (ids, kind) in kinds {
        let run = Inventory::write(sizes.large, ids).register::<1>();
        let what = format!("{} with {kind} ids: register", format_number(sizes.large));
        report.row(&what, &[run.seconds], SECONDS, AtMost(5.0));
        measure_queries(&run.masters[0], ids, sizes, report);
    }

    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let each = sizes.large / sizes.minions;
    let mut load =
        Load::prepare(&master, sizes.minions, Workload { resources: each, ..Workload::NONE });
    let (seconds, _) = timed(|| load.sign_on());
    assert_eq!(master.answer(&["resource.count"]), json!({"vm": sizes.large}));
    let what =
        format!("{} minions with {each} each: sign on and register", format_number(sizes.minions));
    report.row(&what, &[seconds], SECONDS, Unset);
    measure_queries(&master, Ids::Sequential, sizes, report);
    let mut segments = files(&master.data_dir());
    segments.retain(|(path, _)| path.extension().is_some_and(|ending| ending == "segment"));
    assert!(!segments.is_empty(), "the index has no files");
    report.row("… files in the index", &[segments.len() as f64], COUNT, Unset);
}

fn measure_queries(master: &Master, ids: Ids, sizes: &Sizes, report: &mut Report) {
    for query in Query::all(sizes.large, ids) {
        let what = format!("… {} ({})", query.name, format_number(query.expected.len() as f64));
        report.row(&what, &query.time(master, sizes), MS, AtMost(query.target_ms));
    }
}

impl Query {
    /// The queries whose result size stays constant as a sequential inventory grows.
    pub(crate) fn narrow(count: u32, ids: Ids) -> [Self; 2] {
        let id = resources(count, ids).nth(count as usize / 2).expect("it is not empty").id;
        let prefix = &id[..if ids == Ids::Uuid { 3 } else { id.len() - 3 }];
        Self::with_expected(
            resources(count, ids),
            [
                ("one id", id.clone(), 15.0, &|one| one.id == id),
                ("an id prefix", format!("{prefix}*"), 15.0, &|one| one.id.starts_with(prefix)),
            ],
        )
    }

    pub(crate) fn all(count: u32, ids: Ids) -> impl Iterator<Item = Self> {
        let by_grain = Self::with_expected(
            resources(count, ids),
            [
                ("a rack", "G@rack:r042".into(), 15.0, &|one| one.rack == "r042"),
                ("`serial:AB1*`", "G@serial:AB1*".into(), 15.0, &|one| {
                    one.serial.starts_with("AB1")
                }),
                ("`serial:*AB12*`", "G@serial:*AB12*".into(), 30.0, &|one| {
                    one.serial.contains("AB12")
                }),
                ("a third of them", "G@env:prod".into(), 150.0, &|one| one.env == "prod"),
            ],
        );
        Self::narrow(count, ids).into_iter().chain(by_grain)
    }

    /// Computes the expected ids directly from the resources, without Brine's matchers.
    fn with_expected<const N: usize>(
        resources: impl Iterator<Item = Resource>,
        defs: [QueryDef<'_>; N],
    ) -> [Self; N] {
        let mut answers = [const { Vec::new() }; N];
        for resource in resources {
            let hits = answers.iter_mut().zip(&defs).filter(|(_, (.., test))| test(&resource));
            hits.for_each(|(answer, _)| answer.push(resource.id.clone()));
        }
        std::array::from_fn(|n| {
            let (name, target, target_ms, _) = defs[n].clone();
            answers[n].sort_unstable();
            Self { name, target, target_ms, expected: std::mem::take(&mut answers[n]) }
        })
    }

    /// The row label in a comparison with a baseline.
    pub(crate) fn label(&self, count: u32) -> String {
        let found = format_number(self.expected.len() as f64);
        format!("Among {}, target {} ({found})", format_number(count), self.name)
    }

    pub(crate) fn runs(&self, sizes: &Sizes) -> usize {
        if self.expected.len() > sizes.large as usize { sizes.slow_runs } else { sizes.quick_runs }
    }

    pub(crate) fn time(&self, master: &Master, sizes: &Sizes) -> Vec<f64> {
        let [seconds] = repeat(self.runs(sizes), || {
            let (seconds, outcome) = timed(|| self.run(master));
            self.check(outcome);
            [seconds]
        });
        seconds
    }

    pub(crate) fn run(&self, master: &Master) -> Outcome {
        master.brine(&["--preview-target", "-C", &self.target])
    }

    pub(crate) fn check(&self, outcome: Outcome) {
        let printed = outcome.ok().stdout;
        let ids = printed.lines().filter_map(|line| line.strip_prefix("- "));
        assert_same(&self.target, ids.collect(), &self.expected);
    }
}

/// A name, a compound target, its time budget in milliseconds, and the equivalent predicate.
type QueryDef<'a> = (&'static str, String, f64, &'a dyn Fn(&Resource) -> bool);
