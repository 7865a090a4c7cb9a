//! The subset of ZMTP 3.0 that Brine uses: the NULL greeting and single-frame messages.
//!
//! libzmq buffers a multipart message without limit before a program sees any of it. Brine
//! therefore reads raw bytes from a STREAM socket and frames them here, so that an oversized or
//! multipart message is refused at its header.

const GREETING_BYTES: usize = 64;
const MECHANISM: &[u8; 20] = b"NULL\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

/// A violation of the framing protocol.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("it does not speak ZMTP 3 with the NULL mechanism")]
    Greeting,
    #[error("it sent a multipart message, or a command out of place")]
    Form,
    #[error("it sent a frame of {size} bytes, and the limit is {limit}")]
    TooLarge { size: u64, limit: usize },
}

/// The first bytes that each side sends: its greeting and its READY command. Both sides are
/// DEALERs.
pub fn greeting() -> Vec<u8> {
    let ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER";
    let mut bytes = vec![0; GREETING_BYTES];
    (bytes[0], bytes[9], bytes[10]) = (0xff, 0x7f, 3);
    bytes[12..32].copy_from_slice(MECHANISM);
    bytes.extend([COMMAND, ready.len() as u8]);
    bytes.extend(ready);
    bytes
}

/// Prefixes a message with its frame header.
pub fn frame(message: &[u8]) -> Vec<u8> {
    match u8::try_from(message.len()) {
        Ok(len) => [&[0, len], message].concat(),
        Err(_) => [&[LONG], &(message.len() as u64).to_be_bytes()[..], message].concat(),
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Awaiting {
    #[default]
    Greeting,
    Ready,
    Header,
    Body(usize),
}

/// Splits one connection's bytes into messages, buffering at most one.
#[derive(Debug, Default)]
pub struct Decoder {
    awaiting: Awaiting,
    greeted: bool,
    partial: Vec<u8>,
}

impl Decoder {
    /// Consumes `input` up to the end of the next message. `None` means that all is consumed.
    pub fn decode(
        &mut self,
        input: &mut &[u8],
        limit: usize,
    ) -> Result<Option<Vec<u8>>, FrameError> {
        loop {
            match self.awaiting {
                Awaiting::Greeting => {
                    let whole = self.fill(input, GREETING_BYTES);
                    if self.partial.first().is_some_and(|&first| first != 0xff) {
                        return Err(FrameError::Greeting);
                    }
                    if !whole {
                        return Ok(None);
                    }
                    let greeting = std::mem::take(&mut self.partial);
                    if greeting[9] & 1 == 0 || greeting[10] < 3 || greeting[12..32] != *MECHANISM {
                        return Err(FrameError::Greeting);
                    }
                    self.awaiting = Awaiting::Ready;
                }
                Awaiting::Ready | Awaiting::Header => match self.header(input, limit)? {
                    Some(size) => self.awaiting = Awaiting::Body(size),
                    None => return Ok(None),
                },
                Awaiting::Body(size) => {
                    if !self.fill(input, size) {
                        return Ok(None);
                    }
                    self.awaiting = Awaiting::Header;
                    let body = std::mem::take(&mut self.partial);
                    if std::mem::replace(&mut self.greeted, true) {
                        return Ok(Some(body));
                    }
                }
            }
        }
    }

    fn header(&mut self, input: &mut &[u8], limit: usize) -> Result<Option<usize>, FrameError> {
        if !self.fill(input, 2) {
            return Ok(None);
        }
        let flags = self.partial[0];
        if flags & MORE != 0 || (flags & COMMAND != 0) != (self.awaiting == Awaiting::Ready) {
            return Err(FrameError::Form);
        }
        if flags & LONG != 0 && !self.fill(input, 9) {
            return Ok(None);
        }
        let size = self.partial.drain(..).skip(1).fold(0, |sum, byte| sum << 8 | u64::from(byte));
        if size > limit as u64 {
            return Err(FrameError::TooLarge { size, limit });
        }
        Ok(Some(size as usize))
    }

    /// Moves input to `partial` until that has `len` bytes. Returns whether it does.
    fn fill(&mut self, input: &mut &[u8], len: usize) -> bool {
        let wanted = len.saturating_sub(self.partial.len());
        let (head, rest) = input.split_at(wanted.min(input.len()));
        if !head.is_empty() {
            self.partial.reserve_exact(wanted);
            self.partial.extend_from_slice(head);
        }
        *input = rest;
        self.partial.len() >= len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8], piece: usize) -> Result<Vec<Vec<u8>>, FrameError> {
        let (mut decoder, mut messages) = (Decoder::default(), Vec::new());
        for mut piece in bytes.chunks(piece) {
            while let Some(message) = decoder.decode(&mut piece, 1000)? {
                messages.push(message);
            }
        }
        Ok(messages)
    }

    #[test]
    fn messages_are_found_however_the_bytes_are_cut() {
        let messages = [vec![7; 255], vec![], vec![8; 256], vec![9; 1000], vec![]];
        let bytes = [greeting(), messages.iter().flat_map(|m| frame(m)).collect()].concat();
        for piece in [1, 2, 3, 63, 64, 65, 4096] {
            assert_eq!(decode(&bytes, piece).unwrap(), messages);
        }
    }

    #[test]
    fn what_could_be_endless_is_refused_at_its_header() {
        let after_greeting = |bytes: &[u8]| decode(&[&greeting(), bytes].concat(), 1);
        assert_eq!(after_greeting(&[MORE, 1]), Err(FrameError::Form));
        assert_eq!(after_greeting(&[COMMAND, 1]), Err(FrameError::Form));
        let huge = after_greeting(&[LONG, 255, 255, 255, 255, 255, 255, 255, 255]);
        assert_eq!(huge, Err(FrameError::TooLarge { size: u64::MAX, limit: 1000 }));
        assert_eq!(decode(b"G", 1), Err(FrameError::Greeting));
    }
}
