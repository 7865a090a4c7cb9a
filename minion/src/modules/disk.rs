//! `disk.usage`

use anyhow::{Result, ensure};
use brine_runtime::arguments::{Keywords, Rest};
use brine_runtime::function::{Function, Return};
use brine_system::command::output_of;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl Usage;
}

/// The flags of `df` that take no value and add no column.
const FLAGS: &str = "ahHiklPv";

const BLOCKS: [&str; 4] = ["1K-blocks", "used", "available", "capacity"];
const INODES: [&str; 4] = ["inodes", "used", "free", "use"];

/// Salt names the flags argument `args`, but a field of that name takes all positional arguments.
#[derive(Deserialize)]
struct Usage {
    args: Rest,
    kwargs: Keywords,
}

impl Function<CallContext, Return> for Usage {
    const NAME: &str = "disk.usage";
    const HELP: &str = "Returns the `df` figures for each mount point. `args` are its flags, such \
        as `i` for inodes or `l` for local file systems.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let mut given = self.args.0;
        for (name, argument) in self.kwargs.0 {
            ensure!(name == "args", "unknown argument `{name}`; did you mean `args`?");
            given.push(argument);
        }
        let given = given.iter().filter(|argument| !argument.value.is_null());
        let flags = String::from_iter(given.map(brine_sls::data::text)).replace('-', "");
        ensure!(flags.chars().all(|flag| FLAGS.contains(flag)), "the flags must be among {FLAGS}");
        // Run `df` as a child process, which can be killed if it hangs on a dead network mount.
        let table = output_of(format!("df -Pk{flags}")).await?;
        let columns = if flags.contains('i') { INODES } else { BLOCKS };
        let mounts = table.lines().skip(1).filter_map(|line| parse_mount(line, columns));
        Ok(Return::ok(Map::from_iter(mounts)))
    }
}

/// Parses one line of `df`. The device and mount point may contain spaces, so this searches for the
/// four numeric columns.
fn parse_mount(line: &str, columns: [&str; 4]) -> Option<(String, Value)> {
    let (row, point) = line.match_indices(" /").find_map(|(offset, _)| {
        let row = Vec::from_iter(line[..offset].split_whitespace());
        let is_number = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit() || c == '-');
        let (_, numbers) = row.split_last_chunk::<4>()?;
        numbers.iter().all(is_number).then(|| (row.clone(), &line[offset + 1..]))
    })?;
    let (device, numbers) = row.split_last_chunk::<4>()?;
    let device = device.join(" ");
    let fields = [("filesystem", &*device)].into_iter().chain(columns.into_iter().zip(*numbers));
    Some((point.to_owned(), fields.collect()))
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    #[test]
    fn a_device_and_a_mount_point_may_hold_spaces() {
        let expected = json!({
            "filesystem": "//nas/a b", "1K-blocks": "100", "used": "1", "available": "99",
            "capacity": "1%",
        });
        let line = "//nas/a b   100  1   99   1% /mnt/my  disk /2";
        assert_eq!(parse_mount(line, BLOCKS), Some(("/mnt/my  disk /2".into(), expected)));
        assert_eq!(parse_mount("proc 0 0 0 - /proc", INODES).unwrap().1["use"], "-");
    }
}
