//! A `.list` file. Like apt, this assumes no encoding, and unchanged lines keep their bytes.

use super::RepoEntry;

pub(super) const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(super) struct List {
    /// Each line includes its line ending, except possibly the last.
    lines: Vec<Vec<u8>>,
    /// The line ending for new lines.
    ending: &'static [u8],
}

impl List {
    pub(super) fn new(bytes: &[u8]) -> Self {
        let lines = Vec::from_iter(bytes.split_inclusive(|it| *it == b'\n').map(Vec::from));
        let is_crlf = lines.first().is_some_and(|line| line.ends_with(b"\r\n"));
        Self { lines, ending: if is_crlf { b"\r\n" } else { b"\n" } }
    }

    pub(super) fn bytes(&self) -> Vec<u8> {
        self.lines.concat()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = RepoEntry> {
        self.lines.iter().filter_map(|line| parse(line))
    }

    /// The number of lines that are neither blank nor comments.
    pub(super) fn active_lines(&self) -> usize {
        let is_active = |line: &&Vec<u8>| line.trim_ascii().first().is_some_and(|it| *it != b'#');
        self.lines.iter().filter(is_active).count()
    }

    pub(super) fn clear(&mut self) {
        self.lines.clear();
    }

    pub(super) fn push(&mut self, entry: &RepoEntry) {
        if let Some(last) = self.lines.last_mut().filter(|last| !last.ends_with(b"\n")) {
            last.extend(self.ending);
        }
        self.lines.push([entry.to_string().as_bytes(), self.ending].concat());
    }

    /// Replaces each entry with those that `change` returns for it. `None` leaves the line
    /// unchanged.
    pub(super) fn edit(&mut self, mut change: impl FnMut(&RepoEntry) -> Option<Vec<RepoEntry>>) {
        for line in std::mem::take(&mut self.lines) {
            match parse(&line).and_then(|old| Some((change(&old)?, old))) {
                // apt cannot read an entry after a byte order mark, so rewrite that line even if it
                // is unchanged.
                Some((new, old))
                    if new != std::slice::from_ref(&old) || line.starts_with(BYTE_ORDER_MARK) =>
                {
                    new.iter().for_each(|entry| self.push_in_place_of(&line, &old, entry));
                }
                _ => self.lines.push(line),
            }
        }
    }

    /// Appends `new` with the line ending of `line`, and with the original bytes of its comment
    /// unless `new` has a different one.
    fn push_in_place_of(&mut self, line: &[u8], old: &RepoEntry, new: &RepoEntry) {
        let text = line.trim_ascii_end();
        let endings: [&[u8]; 2] = [b"\r\n", b"\n"];
        let ending = endings.into_iter().find(|it| line.ends_with(it)).unwrap_or(self.ending);
        let (mut new, mut comment) = (new.clone(), Vec::new());
        if new.comment.is_empty() || new.comment == old.comment {
            let entry = text.iter().skip_while(|it| !it.is_ascii_alphabetic());
            comment.extend(entry.skip_while(|it| **it != b'#'));
            new.comment.clear();
        }
        let gap = if comment.is_empty() { "" } else { " " };
        self.lines.push([format!("{new}{gap}").as_bytes(), &comment, ending].concat());
    }
}

fn parse(line: &[u8]) -> Option<RepoEntry> {
    let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
    RepoEntry::parse(&String::from_utf8_lossy(line)).ok()
}
