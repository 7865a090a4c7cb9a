//! Streams the records at a plain path of each JSON document, and skips the rest in constant memory.

use brine_runtime::spelling;
use brine_wire::limits;
use jiter::Jiter;

use super::error::{Location, ReadError, quoted, quoted_list};
use super::expression::Step;
use super::id_field::IdField;
use super::json::{self, Packer, unexpected};
use super::records::Emit;
use super::text::TextBuffer;

/// How many of an object's keys are kept to suggest one.
const MAX_SUGGESTIONS: usize = 200;

pub(super) fn read(
    text: &mut TextBuffer<'_>,
    steps: &[Step],
    id_field: &IdField,
    emit: &mut Emit<'_>,
) -> Result<(), ReadError> {
    let mut is_empty = true;
    let emit: &mut Emit<'_> = &mut |id, packed, location| {
        is_empty = false;
        emit(id, packed, location)
    };
    let outcomes = steps.iter().map(|_| StepOutcome::Untried).collect();
    let mut walker = Walker { text, steps, outcomes, packer: Packer::new(id_field), emit };
    while json::next_document(walker.text)?.is_some() {
        walker.follow(0)?;
    }
    let missed = walker.outcomes.into_iter().find_map(|outcome| match outcome {
        StepOutcome::Missed(error) => Some(error),
        StepOutcome::Untried | StepOutcome::Matched => None,
    });
    missed.filter(|_| is_empty).map_or(Ok(()), Err)
}

/// An optional step may miss, but one that never matches is a mistake.
enum StepOutcome {
    Untried,
    Matched,
    Missed(ReadError),
}

struct Walker<'a, 'input> {
    text: &'a mut TextBuffer<'input>,
    steps: &'a [Step],
    outcomes: Vec<StepOutcome>,
    packer: Packer<'a>,
    emit: &'a mut Emit<'a>,
}

impl Walker<'_, '_> {
    /// Applies the steps from `index` on to the next value.
    fn follow(&mut self, index: usize) -> Result<(), ReadError> {
        let (start, steps) = (next_byte(self.text)?, self.steps);
        let at = Location::from(self.text.line_number());
        let Some(step) = steps.get(index) else {
            return json::read_records(self.text, &mut self.packer, self.emit);
        };
        match (&step.key, start) {
            (None, b'[' | b'{') => {
                self.outcomes[index] = StepOutcome::Matched;
                let mut members = Members::open(self.text, start);
                while members.next(self.text)? {
                    self.follow(index + 1)?;
                }
                Ok(())
            }
            (Some(key), b'{') => self.follow_key(index, key, at),
            _ => {
                skip_value(self.text, 0)?;
                let found = match start {
                    b'n' if step.is_optional && index > 0 => return Ok(()),
                    b'n' if index > 0 => "null; if that means no records, end the path with ?",
                    b'[' => "a list; put [] before the key",
                    _ => "neither a list nor an object",
                };
                self.miss(index, at, || format!("is {found}"))
            }
        }
    }

    fn follow_key(&mut self, index: usize, key: &str, at: Location) -> Result<(), ReadError> {
        let (mut members, mut others, mut is_found) =
            (Members::open(self.text, b'{'), Vec::new(), false);
        while members.next(self.text)? {
            if members.key != key {
                if !is_found && others.len() < MAX_SUGGESTIONS && members.key.len() < 256 {
                    others.push(members.key.clone());
                }
                skip_value(self.text, 0)?;
            } else if std::mem::replace(&mut is_found, true) {
                let why = format!("the key {} is given twice", quoted(key));
                return Err(ReadError::AtLine(self.text.line_number(), why));
            } else {
                self.outcomes[index] = StepOutcome::Matched;
                self.follow(index + 1)?;
            }
        }
        if is_found {
            return Ok(());
        }
        let others = || others.iter().map(String::as_str);
        self.miss(index, at, || match spelling::nearest(key, others()) {
            Some(near) => format!("has no key {}; did you mean {}?", quoted(key), quoted(near)),
            None => format!("has no key {} (it has {})", quoted(key), quoted_list(others())),
        })
    }

    fn miss(
        &mut self,
        index: usize,
        at: Location,
        why: impl Fn() -> String,
    ) -> Result<(), ReadError> {
        let steps = self.steps;
        let error = || {
            let name = |step: &Step| step.key.as_ref().map_or("[]".into(), |key| format!(".{key}"));
            let path = String::from_iter(steps[..index].iter().map(name));
            let path = if path.is_empty() { "the document" } else { &path };
            ReadError::At(at, format!("select: {path} {}", why()))
        };
        match self.outcomes[index] {
            _ if !steps[index].is_optional => return Err(error()),
            StepOutcome::Untried => self.outcomes[index] = StepOutcome::Missed(error()),
            StepOutcome::Matched | StepOutcome::Missed(_) => {}
        }
        Ok(())
    }
}

/// Steps through a list or an object.
struct Members {
    closer: u8,
    is_first: bool,
    /// The current member's key, in an object.
    key: String,
}

impl Members {
    fn open(text: &mut TextBuffer<'_>, opener: u8) -> Self {
        text.consume(1);
        Self {
            closer: if opener == b'[' { b']' } else { b'}' },
            is_first: true,
            key: String::new(),
        }
    }

    /// Moves to the start of the next value, or past the end and returns false.
    fn next(&mut self, text: &mut TextBuffer<'_>) -> Result<bool, ReadError> {
        if !std::mem::take(&mut self.is_first) && next_byte(text)? != self.closer {
            expect(text, b',', "a comma or a closing bracket")?;
        }
        if next_byte(text)? == self.closer {
            text.consume(1);
            return Ok(false);
        }
        if self.closer == b'}' {
            self.read_key(text)?;
            expect(text, b':', "a colon")?;
        }
        Ok(true)
    }

    fn read_key(&mut self, text: &mut TextBuffer<'_>) -> Result<(), ReadError> {
        loop {
            let mut jiter = Jiter::new(text.rest());
            let outcome = jiter.next_str().map(|key| key.clone_into(&mut self.key));
            let len = jiter.current_index();
            match outcome {
                Ok(()) => break text.consume(len),
                Err(error) if !text.ended() && json::may_be_truncated(&error, text.rest()) => {
                    text.read_more()?
                }
                Err(_) => return Err(unexpected(text, "a key in double quotes")),
            }
        }
        Ok(())
    }
}

fn next_byte(text: &mut TextBuffer<'_>) -> Result<u8, ReadError> {
    text.skip_whitespace()?.ok_or_else(|| cut_short(text))
}

fn cut_short(text: &TextBuffer<'_>) -> ReadError {
    ReadError::AtLine(text.line_number(), "the document is cut short".into())
}

fn expect(text: &mut TextBuffer<'_>, byte: u8, what: &str) -> Result<(), ReadError> {
    if next_byte(text)? != byte {
        return Err(unexpected(text, what));
    }
    text.consume(1);
    Ok(())
}

fn skip_value(text: &mut TextBuffer<'_>, depth: usize) -> Result<(), ReadError> {
    match next_byte(text)? {
        b'[' | b'{' if depth == 4 * limits::DEPTH => {
            let why = format!("values are nested more than {depth} levels deep");
            Err(ReadError::AtLine(text.line_number(), why))
        }
        opener @ (b'[' | b'{') => {
            let mut members = Members::open(text, opener);
            while members.next(text)? {
                skip_value(text, depth + 1)?;
            }
            Ok(())
        }
        b'"' => skip_string(text),
        _ => skip_literal(text),
    }
}

fn skip_string(text: &mut TextBuffer<'_>) -> Result<(), ReadError> {
    text.consume(1);
    loop {
        let len = text.rest().len();
        match memchr::memchr2(b'"', b'\\', text.rest()) {
            Some(at) if text.rest()[at] == b'"' => break text.consume(at + 1),
            Some(at) if at + 1 < len => text.consume(at + 2),
            _ if text.ended() => return Err(cut_short(text)),
            backslash => {
                text.consume(backslash.unwrap_or(len));
                text.read_more()?;
            }
        }
    }
    Ok(())
}

fn skip_literal(text: &mut TextBuffer<'_>) -> Result<(), ReadError> {
    let len = loop {
        match text
            .rest()
            .iter()
            .position(|byte| !byte.is_ascii_alphanumeric() && !b"+-.".contains(byte))
        {
            None if !text.ended() => text.read_more()?,
            end => break end.unwrap_or(text.rest().len()),
        }
    };
    let mut jiter = Jiter::new(&text.rest()[..len]).with_allow_inf_nan();
    if jiter.next_skip().and_then(|()| jiter.finish()).is_err() {
        return Err(unexpected(text, "a JSON value"));
    }
    text.consume(len);
    Ok(())
}
