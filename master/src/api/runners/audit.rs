//! The `audit.list` runner.

use anyhow::{Result, anyhow};
use brine_runtime::cli::UsageError;
use brine_runtime::function::Function;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::to_value;
use serde::Deserialize;

use super::layout::{Layout, Page};
use super::{Need, ReplyItem, Runner, RunnerContext};
use crate::audit::{AuditPage, AuditQuery, ListedEntry};
use crate::inventory::history::parse_any_time;

pub(super) const RUNNERS: &[Runner] = &[Runner::of::<List>(Need::Granted)];

/// The most entries that are held in memory, as they are without `format` or with `limit`.
const MAX_HELD_ENTRIES: usize = 10_000;

const COLUMNS: [&str; 11] =
    ["time", "user", "via", "from", "allowed", "count", "jid", "fun", "tgt", "arg", "reason"];

#[derive(Deserialize)]
struct List {
    user: Option<String>,
    fun: Option<String>,
    since: Option<String>,
    until: Option<String>,
    allowed: Option<bool>,
    jid: Option<String>,
    limit: Option<usize>,
    format: Option<Layout>,
}

impl Function<RunnerContext, ()> for List {
    const NAME: &str = "audit.list";
    const HELP: &str = "Lists the audit log, oldest first. user and fun are globs, and since and \
        until are ages such as 24h, or times. It shows the latest 10,000 entries, or the latest \
        limit=N, and all with format=table, csv or jsonl.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        if self.limit.is_some_and(|limit| limit == 0 || limit > MAX_HELD_ENTRIES) {
            let why = format!("limit is from 1 to {MAX_HELD_ENTRIES}; for more, use format= alone");
            return Err(UsageError(why).into());
        }
        let jid = self.jid.map(|text| text.parse::<Jid>().map_err(|why| anyhow!(UsageError(why))));
        let mut query = AuditQuery {
            user: self.user,
            fun: self.fun,
            since: self.since.as_deref().map(parse_any_time).transpose()?,
            until: self.until.as_deref().map(parse_any_time).transpose()?,
            allowed: self.allowed,
            jid: jid.transpose()?,
            ..AuditQuery::default()
        };
        if let Some(warning) = run.master.audit.catch_up(run.rights.is_full()).await {
            run.sink.warn(warning).await?;
        }
        let Some(layout) = self.format else {
            let entries = latest(query, self.limit, &run).await?;
            return run.reply(entries).await;
        };
        let mut page = Page::with_header(layout, &COLUMNS);
        if self.limit.is_some() {
            return send(&latest(query, self.limit, &run).await?, &mut page, &run).await;
        }
        query.oldest_first = true;
        loop {
            let AuditPage { entries, next } = read(query.clone(), &run).await?;
            send(&entries, &mut page, &run).await?;
            query.cursor = next;
            if query.cursor.is_none() {
                return Ok(());
            }
        }
    }
}

async fn read(query: AuditQuery, run: &RunnerContext) -> Result<AuditPage> {
    run.master.audit.page(query, (!run.rights.is_full()).then_some(&run.principal)).await
}

/// The latest entries, oldest first.
async fn latest(
    mut query: AuditQuery,
    limit: Option<usize>,
    run: &RunnerContext,
) -> Result<Vec<ListedEntry>> {
    let (mut all, wanted) = (Vec::new(), limit.unwrap_or(MAX_HELD_ENTRIES));
    loop {
        query.limit = wanted - all.len();
        let AuditPage { entries, next } = read(query.clone(), run).await?;
        all.extend(entries);
        query.cursor = next;
        if query.cursor.is_none() || all.len() == wanted {
            break;
        }
    }
    if query.cursor.is_some() && limit.is_none() {
        let warning = format!("these are the latest {wanted} entries; format=jsonl lists all");
        run.sink.warn(warning).await?;
    }
    all.reverse();
    Ok(all)
}

async fn send(entries: &[ListedEntry], page: &mut Page, run: &RunnerContext) -> Result<()> {
    for entry in entries {
        page.push_map(&to_value(entry)?, &COLUMNS);
    }
    let text = page.take()?;
    run.sink.send(ReplyItem::Text(text)).await
}
