//! The runners that start, show and control runs of an orchestration.

use anyhow::Result;
use brine_orchestration::{STARTERS, return_of};
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::cli::UsageError;
use brine_runtime::function::Function;
use brine_runtime::terminal::escape_json;
use brine_wire::Call;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Value, to_value};
use serde::Deserialize;

use super::layout::{Layout, Page, cell_text};
use super::{Lossless, Need, ReplyItem, Runner, RunnerContext};
use crate::automation::runs::{Control, Follower, RunQuery, RunStatus, Started};
use crate::inventory::history::parse_any_time;

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Start<0>>(Need::Granted),
    Runner::of::<Start<1>>(Need::Granted),
    Runner::of::<Start<2>>(Need::Granted),
    Runner::of::<Start<3>>(Need::Granted),
    Runner::of::<Start<4>>(Need::Granted),
    Runner::of::<Cancel>(Need::Granted),
    Runner::of::<List>(Need::Granted),
    Runner::of::<Pause>(Need::Granted),
    Runner::of::<Resume>(Need::Granted),
    Runner::of::<Status>(Need::Granted),
    Runner::of::<Watch>(Need::Granted),
];

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;

const COLUMNS: [&str; 10] = [
    "jid",
    "status",
    "name",
    "user",
    "test",
    "steps_ended",
    "steps_total",
    "master",
    "started",
    "ended",
];

impl RunnerContext {
    /// The account whose runs the caller has, unless they have all.
    fn only_of(&self) -> Option<String> {
        (!self.rights.is_full()).then(|| self.principal.account())
    }

    async fn find_run(&self, jid: &str) -> Result<(Jid, Follower)> {
        let jid = jid.parse::<Jid>().map_err(UsageError)?;
        Ok((jid, self.master.runs.follow(jid, self.only_of().as_deref()).await?))
    }

    async fn control_run(&self, jid: &str, control: Control) -> Result<()> {
        let (jid, _) = self.find_run(jid).await?;
        self.reply(self.master.runs.control(jid, control, &self.principal).await?).await
    }

    async fn reply_with_answer(&self, answer: Value) -> Result<()> {
        self.sink.send(ReplyItem::Value(Lossless(answer))).await
    }
}

/// The starter with this index.
#[derive(Deserialize)]
struct Start<const INDEX: usize> {
    args: Rest,
    kwargs: Keywords,
}

impl<const INDEX: usize> Function<RunnerContext, ()> for Start<INDEX> {
    const NAME: &'static str = STARTERS[INDEX].0;
    const HELP: &'static str = STARTERS[INDEX].1;

    async fn run(self, run: RunnerContext) -> Result<()> {
        let call =
            Call { function: STARTERS[INDEX].0.into(), args: self.args.0, kwargs: self.kwargs.0 };
        start(call, run).await
    }
}

async fn start(call: Call, run: RunnerContext) -> Result<()> {
    let starter = call.function.clone();
    let answer = match run.master.runs.start(run.jid, call, run.principal.clone()).await? {
        Started::Running { warnings } => {
            for warning in warnings {
                run.sink.warn(warning).await?;
            }
            run.master.runs.answer(run.jid).await?
        }
        Started::NotCompiled { answer, .. } => answer,
    };
    run.reply_with_answer(return_of(&starter, answer)).await
}

#[derive(Deserialize)]
struct Status {
    jid: String,
}

impl Function<RunnerContext, ()> for Status {
    const NAME: &str = "state.orchestrate_status";
    const HELP: &str = "Shows a run's status (running, paused, succeeded, failed or cancelled), and \
        each step's.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let (_, mut follower) = run.find_run(&self.jid).await?;
        run.reply(follower.next().await?).await
    }
}

#[derive(Deserialize)]
struct Watch {
    jid: String,
}

impl Function<RunnerContext, ()> for Watch {
    const NAME: &str = "state.orchestrate_watch";
    const HELP: &str = "Follows a run to its end, and gives its return as state.orchestrate does.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let (jid, _) = run.find_run(&self.jid).await?;
        run.reply_with_answer(run.master.runs.answer(jid).await?).await
    }
}

#[derive(Deserialize)]
struct Pause {
    jid: String,
}

impl Function<RunnerContext, ()> for Pause {
    const NAME: &str = "state.orchestrate_pause";
    const HELP: &str = "Holds a run before its next step or wave. What is in progress goes on.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.control_run(&self.jid, Control::Pause).await
    }
}

#[derive(Deserialize)]
struct Resume {
    jid: String,
}

impl Function<RunnerContext, ()> for Resume {
    const NAME: &str = "state.orchestrate_resume";
    const HELP: &str = "Lets a paused run go on. In one that failed or was cancelled, it runs the \
        steps that did not succeed, on the targets where they did not.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.control_run(&self.jid, Control::Resume).await
    }
}

#[derive(Deserialize)]
struct Cancel {
    jid: String,
}

impl Function<RunnerContext, ()> for Cancel {
    const NAME: &str = "state.orchestrate_cancel";
    const HELP: &str =
        "Ends a run. It starts nothing more, and what is running on a minion continues.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        run.control_run(&self.jid, Control::Cancel).await
    }
}

#[derive(Deserialize)]
struct List {
    status: Option<RunStatus>,
    user: Option<String>,
    name: Option<String>,
    since: Option<String>,
    limit: Option<usize>,
    format: Option<Layout>,
}

impl Function<RunnerContext, ()> for List {
    const NAME: &str = "state.orchestrate_list";
    const HELP: &str = "Lists the latest 100 runs, or limit=N, newest first. user and name are globs, \
        since is an age such as 2h or a time, and format is table, csv or jsonl.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let limit = self.limit.unwrap_or(DEFAULT_LIMIT);
        if !(1..=MAX_LIMIT).contains(&limit) {
            return Err(UsageError(format!("limit is from 1 to {MAX_LIMIT}")).into());
        }
        let since = self.since.as_deref().map(parse_any_time).transpose()?;
        let Self { status, user, name, .. } = self;
        let query = RunQuery { status, user, name, since, cursor: None, limit };
        let list = run.master.runs.list(query, run.only_of().as_deref()).await?;
        if list.next.is_some() && self.limit.is_none() {
            run.sink.warn(format!("these are the latest {limit} runs; limit=N lists more")).await?;
        }
        if self.format.is_none() && run.wants_json {
            return run.reply(list.runs).await;
        }
        let mut page = Page::new(self.format.unwrap_or(Layout::Table));
        if page.layout != Layout::Jsonl {
            page.push(COLUMNS.map(str::to_owned).to_vec());
        }
        for summary in list.runs {
            let summary = to_value(summary)?;
            page.push(match page.layout {
                Layout::Jsonl => vec![escape_json(&summary.to_string()).into_owned()],
                _ => COLUMNS.map(|column| cell_text(summary[column].clone())).to_vec(),
            });
        }
        let text = page.take()?;
        run.sink.send(ReplyItem::Text(text)).await
    }
}
