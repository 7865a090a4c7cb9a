//! Prints a map of any size whose entries arrive in any order.

use std::io;

use brine_wire::value::Value;

use super::Printer;

/// The size of the sort buffer. A larger map is printed in sorted runs of this size.
const BUFFER_BYTES: usize = 32 << 20;

/// Prints a map as one document, in bounded memory, and sorted unless it is very large.
#[derive(Default)]
pub struct LargeMap {
    buffered: Vec<(String, Value)>,
    bytes: usize,
    begun: bool,
}

impl LargeMap {
    pub fn add(&mut self, key: String, value: Value, printer: &mut Printer) -> io::Result<()> {
        self.bytes += Self::entry_bytes(&key, &value);
        self.buffered.push((key, value));
        if self.bytes < BUFFER_BYTES { Ok(()) } else { self.print_buffered(printer) }
    }

    pub fn finish(mut self, printer: &mut Printer) -> io::Result<()> {
        self.print_buffered(printer)?;
        printer.end_map()
    }

    /// Estimates an entry's size in memory.
    pub fn entry_bytes(key: &str, value: &Value) -> usize {
        let inner = match value {
            Value::String(text) => text.len(),
            Value::Array(members) => {
                members.iter().map(|member| Self::entry_bytes("", member)).sum()
            }
            Value::Object(entries) => {
                entries.iter().map(|(key, value)| Self::entry_bytes(key, value)).sum()
            }
            _ => 0,
        };
        size_of::<(String, Value)>() + key.len() + inner
    }

    fn print_buffered(&mut self, printer: &mut Printer) -> io::Result<()> {
        if !std::mem::replace(&mut self.begun, true) {
            printer.begin_map()?;
        }
        self.bytes = 0;
        self.buffered.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        self.buffered.drain(..).try_for_each(|(key, value)| printer.map_entry(&key, &value))
    }
}
