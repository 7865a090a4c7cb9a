//! `status.*`: the host's load, processors, memory and uptime.

use anyhow::{Context, Result};
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use brine_system::command::output_of;
use brine_wire::value::{Map, Value, json};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl Loadavg, Meminfo, Uptime;

    /// Returns the lines of /proc/cpuinfo, as they are for the last processor.
    async "status.cpuinfo"(_) {
        let text = read("/proc/cpuinfo").await?;
        let lines = text.lines().filter_map(|line| line.split_once(':'));
        Ok(Map::from_iter(lines.map(|(name, value)| match name.trim() {
            "flags" => ("flags", Value::from_iter(value.split_whitespace())),
            name => (name, value.trim().into()),
        })))
    }

    /// Returns the number of processors that the minion may use.
    async "status.nproc"(_) {
        Ok(output_of("nproc".into()).await?.parse::<u32>()?)
    }

    /// Returns the kernel's version line.
    async "status.version"(_) {
        Ok(read("/proc/version").await?.trim().to_owned())
    }
}

#[derive(Deserialize)]
struct Loadavg {}

impl Function<CallContext, Return> for Loadavg {
    const NAME: &str = "status.loadavg";
    const HELP: &str = "Returns the load averages over 1, 5 and 15 minutes.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let [one, five, fifteen] = numbers("/proc/loadavg").await?;
        Ok(Return::ok(json!({"1-min": one, "5-min": five, "15-min": fifteen})))
    }
}

#[derive(Deserialize)]
struct Meminfo {}

impl Function<CallContext, Return> for Meminfo {
    const NAME: &str = "status.meminfo";
    const HELP: &str = "Returns each line of /proc/meminfo, as its value and unit.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(meminfo(&read("/proc/meminfo").await?)))
    }
}

#[derive(Deserialize)]
struct Uptime {}

impl Function<CallContext, Return> for Uptime {
    const NAME: &str = "status.uptime";
    const HELP: &str = "Returns how long the host has been up, and how many users are logged in.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let [seconds] = numbers("/proc/uptime").await?;
        let mut result = uptime(seconds as i64, Timestamp::now())?;
        // Newer systems have no utmp file, and `who` knows its replacement.
        if let Ok(logins) = output_of("who".into()).await {
            result["users"] = logins.lines().count().into();
        }
        Ok(Return::ok(result))
    }
}

fn uptime(seconds: i64, now: Timestamp) -> Result<Value> {
    let since = now.checked_sub(SignedDuration::from_secs(seconds))?;
    Ok(json!({
        "seconds": seconds,
        "since_iso": since.strftime("%Y-%m-%dT%H:%M:%S%.6f").to_string(),
        "since_t": since.as_second(),
        "days": seconds / 86_400,
        "time": format!("{}:{}", seconds / 3600 % 24, seconds / 60 % 60),
    }))
}

fn meminfo(text: &str) -> Map {
    let lines = text.lines().filter_map(|line| line.split_once(':'));
    let entries = lines.map(|(name, rest)| {
        let words = ["value", "unit"].into_iter().zip(rest.split_whitespace());
        (name.to_owned(), Value::from_iter(words))
    });
    entries.collect()
}

/// Parses the first `N` numbers in a file.
async fn numbers<const N: usize>(path: &'static str) -> Result<[f64; N]> {
    let text = read(path).await?;
    let numbers = text.split_whitespace().take(N).map_while(|word| word.parse().ok());
    Vec::from_iter(numbers).try_into().ok().with_context(|| format!("cannot parse {path}"))
}

async fn read(path: &'static str) -> Result<String> {
    let text = blocking(move || std::fs::read_to_string(path)).await;
    text.with_context(|| format!("cannot read {path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uptime_counts_back_from_now() {
        let expected = json!({
            "seconds": 90_305, "since_iso": "2023-11-13T21:08:15.000000",
            "since_t": 1_699_909_695, "days": 1, "time": "1:5",
        });
        assert_eq!(
            uptime(90_305, Timestamp::from_second(1_700_000_000).unwrap()).unwrap(),
            expected
        );
    }

    #[test]
    fn a_line_of_meminfo_may_have_no_unit() {
        let expected = json!({"Active(anon)": {"value": "12", "unit": "kB"}, "HugePages_Free": {"value": "0"}});
        assert_eq!(json!(meminfo("Active(anon):   12 kB\nHugePages_Free:  0\n")), expected);
    }
}
