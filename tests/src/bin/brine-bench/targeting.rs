//! Resolving targets, as whole commands.

use brine_tests::harness::{Fleet, Master, Outcome};
use brine_tests::standard_resource::{Ids, Resource, resources};
use serde_json::json;

use crate::Sizes;
use crate::inventory::Inventory;
use crate::load::{Load, Work};
use crate::measure::{assert_same, files, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{COUNT, MS, Report, SECONDS, figure};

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
        let run = Inventory::write(sizes.many, ids).register::<1>();
        let what = format!("{} with {kind} ids: register", figure(sizes.many));
        report.row(&what, &[run.seconds], SECONDS, AtMost(5.0));
        ask_all(&run.masters[0], ids, sizes, report);
    }

    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let each = sizes.many / sizes.minions;
    let mut load = Load::prepare(&master, sizes.minions, Work { resources: each, ..Work::NONE });
    let (seconds, _) = timed(|| load.sign_on());
    assert_eq!(master.answer(&["resource.count"]), json!({"vm": sizes.many}));
    let what = format!("{} minions with {each} each: sign on and register", figure(sizes.minions));
    report.row(&what, &[seconds], SECONDS, Unset);
    ask_all(&master, Ids::Sequential, sizes, report);
    let mut segments = files(&master.data_dir());
    segments.retain(|(path, _)| path.extension().is_some_and(|ending| ending == "segment"));
    assert!(!segments.is_empty(), "the index has no files");
    report.row("… files in the index", &[segments.len() as f64], COUNT, Unset);
}

fn ask_all(master: &Master, ids: Ids, sizes: &Sizes, report: &mut Report) {
    for query in Query::all(sizes.many, ids) {
        let what = format!("… {} ({})", query.name, figure(query.expected.len() as f64));
        report.row(&what, &query.time(master, sizes), MS, AtMost(query.target_ms));
    }
}

impl Query {
    /// Those whose answers do not grow with a sequential inventory.
    pub(crate) fn narrow(count: u32, ids: Ids) -> [Self; 2] {
        let id = resources(count, ids).nth(count as usize / 2).expect("it is not empty").id;
        let prefix = &id[..if ids == Ids::Uuid { 3 } else { id.len() - 3 }];
        Self::answered(
            resources(count, ids),
            [
                ("one id", id.clone(), 15.0, &|one| one.id == id),
                ("an id prefix", format!("{prefix}*"), 15.0, &|one| one.id.starts_with(prefix)),
            ],
        )
    }

    pub(crate) fn all(count: u32, ids: Ids) -> impl Iterator<Item = Self> {
        let by_grain = Self::answered(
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

    /// Works out the answers from the resources themselves, with none of Brine's matching.
    fn answered<const N: usize>(
        resources: impl Iterator<Item = Resource>,
        questions: [Question<'_>; N],
    ) -> [Self; N] {
        let mut answers = [const { Vec::new() }; N];
        for resource in resources {
            let hits = answers.iter_mut().zip(&questions).filter(|(_, (.., test))| test(&resource));
            hits.for_each(|(answer, _)| answer.push(resource.id.clone()));
        }
        std::array::from_fn(|n| {
            let (name, target, target_ms, _) = questions[n].clone();
            answers[n].sort_unstable();
            Self { name, target, target_ms, expected: std::mem::take(&mut answers[n]) }
        })
    }

    /// The name of its row beside a rival.
    pub(crate) fn among(&self, count: u32) -> String {
        let found = figure(self.expected.len() as f64);
        format!("Among {}, target {} ({found})", figure(count), self.name)
    }

    pub(crate) fn runs(&self, sizes: &Sizes) -> usize {
        if self.expected.len() > sizes.many as usize { sizes.slow_runs } else { sizes.quick_runs }
    }

    pub(crate) fn time(&self, master: &Master, sizes: &Sizes) -> Vec<f64> {
        let [seconds] = repeat(self.runs(sizes), || {
            let (seconds, outcome) = timed(|| self.ask(master));
            self.check(outcome);
            [seconds]
        });
        seconds
    }

    pub(crate) fn ask(&self, master: &Master) -> Outcome {
        master.brine(&["--preview-target", "-C", &self.target])
    }

    pub(crate) fn check(&self, outcome: Outcome) {
        let printed = outcome.ok().stdout;
        let ids = printed.lines().filter_map(|line| line.strip_prefix("- "));
        assert_same(&self.target, ids.collect(), &self.expected);
    }
}

/// A name, a compound target, the most milliseconds that it should take, and what it means.
type Question<'a> = (&'static str, String, f64, &'a dyn Fn(&Resource) -> bool);
