//! Checks of the token and list decoders on any bytes, for the property tests and the fuzzer.

#![allow(unsafe_code)]

use std::sync::Arc;

use super::frame::{self, Done, Writer, kind};
use super::owner::{Exposed, Owner};
use super::region::Region;
use super::token::{Key, Secret, Token};
use crate::wire;

const LEN: usize = 256;
const CANARY: u8 = 0xc5;

/// Panics if `bytes` are taken for a token that they are not the encoding of.
pub(crate) fn check_token(bytes: &[u8]) {
    if let Ok(token) = Token::decode(bytes) {
        let again = Token::decode(&Token::encode(&token.contact, &token.key));
        assert!(again.is_ok_and(|it| it.contact.address == token.contact.address));
    }
}

/// What came of a message.
#[cfg_attr(not(test), expect(dead_code, reason = "the fuzzer needs only the checks"))]
pub(crate) struct Served {
    pub is_garbled: bool,
    pub refusals: Vec<u64>,
    pub read: Vec<u8>,
    /// The bytes of the one region that may change, which began as 0, 1, 2 and so on.
    pub writable: Vec<u8>,
    pub notifications: usize,
}

/// Has an owner serve `message`. Its region 0 is writable, 1 read-only and 2 revoked, all with a key of
/// zeros, and 3 has a key that the message cannot know. Panics if a byte outside the first changes.
pub(crate) fn serve(mut message: &[u8]) -> Served {
    // Each region lies between two stretches of canaries.
    let first = |at: usize| if (LEN..2 * LEN).contains(&at) { at as u8 } else { CANARY };
    let before = Vec::from_iter((0..9 * LEN).map(first));
    let mut memory = bytemuck::pod_collect_to_vec::<u8, u64>(&before);
    let (exposed, base) = (Arc::<Exposed>::default(), memory.as_mut_ptr().cast::<u8>());
    for number in 0..4 {
        let secret = if number == 3 { Secret::new().unwrap() } else { Secret::default() };
        let key = Key { number, secret, len: LEN, is_writable: (number != 1).into(), is_on_gpu: 0 };
        // SAFETY: the bytes are within `memory`, which is not looked at until the owner is done.
        let region = unsafe { Region::new(base.add((2 * number as usize + 1) * LEN), key, None) };
        if number == 2 {
            region.revoke();
        }
        exposed.regions.lock().insert(number, Arc::new(region));
    }
    let mut owner = Owner::new(exposed.clone());
    let (mut is_garbled, mut refusals, mut read) = (false, Vec::new(), Vec::new());
    while !is_garbled && (!message.is_empty() || owner.has_output()) {
        is_garbled = owner.receive(&mut message).is_err();
        let mut bytes = [0; 100];
        let mut reply = Writer::new(&mut bytes);
        owner.fill(&mut reply);
        let len = reply.len;
        let mut reply = &bytes[..len];
        while !reply.is_empty() {
            match frame::take(&mut reply).unwrap() {
                (kind::DATA, body) => read.extend(body),
                (_, mut body) => refusals.push(wire::take::<Done>(&mut body).unwrap().refusal),
            }
        }
    }
    let after = bytemuck::cast_slice::<u64, u8>(&memory);
    assert!(after[..LEN] == before[..LEN] && after[2 * LEN..] == before[2 * LEN..]);
    let notifications = std::iter::from_fn(|| exposed.notifications.pop()).count();
    assert!(notifications == 0 || notifications <= refusals.iter().filter(|&&it| it == 0).count());
    Served { is_garbled, refusals, read, writable: after[LEN..2 * LEN].to_vec(), notifications }
}

#[cfg(test)]
mod tests {
    use super::super::frame::{Begin, Refusal, Span, action};
    use super::super::token::Contact;
    use super::*;

    /// The frames of one transfer with a notification, whose list comes in two parts.
    fn transfer(region: u64, action: u16, spans: &[Span], data: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; 1 << 16];
        let mut message = Writer::new(&mut bytes);
        let begin =
            Begin { region, action, spans: spans.len() as u32, notifies: 1, ..Begin::default() };
        message.push(kind::BEGIN, &begin, b"note");
        for part in spans.chunks(spans.len().div_ceil(2).max(1)) {
            message.push(kind::LIST, &(), bytemuck::cast_slice(part));
        }
        for part in data.chunks(37).filter(|_| action == action::WRITE) {
            message.push(kind::DATA, &(), part);
        }
        let len = message.len;
        bytes[..len].to_vec()
    }

    /// A list of which about one in four has a span that is out of bounds.
    fn random_list(random: &mut fastrand::Rng) -> (Vec<Span>, Vec<u8>) {
        let spans = Vec::from_iter((0..random.usize(1..12)).map(|_| {
            let offset =
                if random.u8(..50) == 0 { usize::MAX - 3 } else { random.usize(..LEN - 30) };
            Span { offset, len: random.usize(1..48) }
        }));
        let len = spans.iter().map(|span| span.len).sum();
        (spans, (0..len).map(|_| random.u8(..)).collect())
    }

    #[test]
    fn a_list_takes_effect_wholly_or_is_refused_for_its_key_rights_or_bounds() {
        let mut random = fastrand::Rng::with_seed(16);
        for _ in 0..20_000 {
            let ((spans, data), region) = (random_list(&mut random), random.u64(..5));
            let action = if random.bool() { action::WRITE } else { action::READ };
            let is_inside = spans.iter().all(|span| span.offset.saturating_add(span.len) <= LEN);
            let refusal = match region {
                3.. => Some(Refusal::Revoked),
                1 if action == action::WRITE => Some(Refusal::ReadOnly),
                _ if !is_inside => Some(Refusal::Range),
                2 => Some(Refusal::Revoked),
                _ => None,
            };
            let mut memory = Vec::from_iter((0..LEN).map(|at| at as u8));
            let (mut rest, mut read) = (&data[..], Vec::new());
            for span in spans.iter().filter(|_| refusal.is_none()) {
                let bytes = &mut memory[span.offset..][..span.len];
                match (action, region) {
                    (action::WRITE, _) => {
                        bytes.copy_from_slice(rest.split_off(..span.len).unwrap())
                    }
                    (_, 0) => read.extend_from_slice(bytes),
                    _ => read.extend(vec![CANARY; span.len]),
                }
            }
            let served = serve(&transfer(region, action, &spans, &data));
            assert!(!served.is_garbled);
            assert_eq!(served.refusals, [refusal.map_or(0, |it| it as u64)]);
            assert_eq!((served.writable, served.read), (memory, read));
            assert_eq!(served.notifications, usize::from(refusal.is_none()));
        }
    }

    #[test]
    fn no_change_to_a_message_reaches_other_memory() {
        let (mut random, mut garbled) = (fastrand::Rng::with_seed(17), 0);
        for _ in 0..50_000 {
            let (spans, data) = random_list(&mut random);
            let mut message = transfer(random.u64(..4), random.u16(1..4), &spans, &data).repeat(2);
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..message.len().min(160));
                message[at] = if random.bool() { random.u8(..8) } else { random.u8(..) };
            }
            garbled += usize::from(serve(&message).is_garbled);
        }
        assert!((1000..49_000).contains(&garbled), "{garbled}");
    }

    #[test]
    fn a_token_that_is_cut_extended_or_altered_anywhere_is_refused() {
        let key = Key {
            number: 3,
            secret: Secret::new().unwrap(),
            len: 99,
            is_writable: 1,
            is_on_gpu: 0,
        };
        let token = Token::encode(&Contact::new(5, true, vec![9; 40]).unwrap(), &key);
        assert_eq!(Token::decode(&token).unwrap().key.len, 99);
        check_token(&token);
        let is_refused = |bytes: &[u8]| {
            Token::decode(bytes).is_err_and(|it| it.kind() == crate::ErrorKind::Token)
        };
        assert!((0..token.len()).all(|len| is_refused(&token[..len])));
        assert!(is_refused(&[&token[..], &[0]].concat()));
        for bit in 0..8 * token.len() {
            let mut altered = token.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert!(is_refused(&altered), "bit {bit}");
        }
    }
}
