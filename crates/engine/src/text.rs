//! Builds a reply's text from its tokens' bytes, and finds stop words in it.

pub(crate) struct Text {
    whole: String,
    /// The first bytes of a character that a later token completes.
    partial: Vec<u8>,
    /// How much of it a stream has been given.
    released: usize,
}

impl Text {
    pub fn for_tokens(tokens: usize) -> Self {
        Self { whole: String::with_capacity(8 * tokens), partial: Vec::with_capacity(64), released: 0 }
    }

    /// Appends a token. If that completes any of `stop_words`, cuts the text at the earliest and returns true.
    ///
    /// Bytes that cannot be part of a character are dropped.
    pub fn push(&mut self, piece: &[u8], stop_words: &[String]) -> bool {
        let seen = self.whole.len();
        self.partial.extend(piece);
        let mut unfinished = 0;
        for chunk in self.partial.utf8_chunks() {
            self.whole.push_str(chunk.valid());
            unfinished = chunk.invalid().len();
        }
        self.partial.drain(..self.partial.len() - unfinished);

        let find = |word: &String| {
            let from = self.whole.ceil_char_boundary((seen + 1).saturating_sub(word.len()).min(self.whole.len()));
            Some(from + self.whole[from..].find(word)?)
        };
        let cut = stop_words.iter().filter_map(find).min();
        cut.inspect(|&start| self.whole.truncate(start)).is_some()
    }

    /// Starts again from these pieces, which have all that was released.
    pub fn rewind<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) {
        self.whole.clear();
        self.partial.clear();
        pieces.for_each(|piece| _ = self.push(piece, &[]));
    }

    pub fn as_str(&self) -> &str {
        &self.whole
    }

    /// With those of a character that is not yet whole.
    pub fn bytes(&self) -> usize {
        self.whole.len() + self.partial.len()
    }

    /// What has been added since the last call, up to `end` and short of any end that could grow into one of `stop_words`.
    pub fn release(&mut self, end: usize, stop_words: &[String]) -> &str {
        let start = self.released;
        let whole = &self.whole[..self.whole.floor_char_boundary(end).max(start)];
        let mut places = whole[start..].char_indices().map(|(at, _)| start + at);
        self.released =
            places.find(|&at| stop_words.iter().any(|word| word.starts_with(&whole[at..]))).unwrap_or(whole.len());
        &whole[start..self.released]
    }

    pub fn into_string(self) -> String {
        self.whole
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text, and how many pieces it took.
    fn read(pieces: &[&[u8]], stop_words: &[&str]) -> (String, usize) {
        let (mut text, stop_words) =
            (Text::for_tokens(0), stop_words.iter().map(|&word| word.into()).collect::<Vec<_>>());
        let taken = pieces.iter().position(|piece| text.push(piece, &stop_words)).map_or(pieces.len(), |last| last + 1);
        (text.into_string(), taken)
    }

    #[test]
    fn stop_words_match_across_and_inside_tokens_and_cut_at_the_earliest() {
        assert_eq!(read(&[b"Hi.", b" Yo", b"u", b": x", b"y"], &["You:"]), ("Hi. ".into(), 4));
        assert_eq!(read(&[b"a.\nb", b"c"], &["\n"]), ("a.".into(), 1));
        assert_eq!(read(&[b"xab", b"cd"], &["c", "abcd"]), ("x".into(), 2));
        assert_eq!(read(&[b"xab", b"c", b"d"], &["c", "abcd"]), ("xab".into(), 2));
        assert_eq!(read(&["é".as_bytes(), b"\xe4\xbd", b"\xa0!"], &["你", "zz"]), ("é".into(), 3));
    }

    proptest::proptest! {
        #[test]
        fn what_is_released_adds_up_to_the_text(pieces in proptest::collection::vec("[abé]{0,3}", 0..12), words in proptest::collection::vec("[abé]{2,4}", 0..3)) {
            let (mut text, mut streamed) = (Text::for_tokens(0), String::new());
            for piece in pieces {
                if text.push(piece.as_bytes(), &words) {
                    break;
                }
                streamed += text.release(usize::MAX, &words);
            }
            streamed += text.release(usize::MAX, &[]);
            proptest::prop_assert_eq!(streamed, text.into_string());
        }
    }

    proptest::proptest! {
        #[test]
        fn wherever_bytes_are_cut_the_text_ends_at_its_first_stop_word(text in "[aé你👩]{0,12}", word in "[aé你👩]{1,3}", size in 1..6usize) {
            let pieces: Vec<_> = text.as_bytes().chunks(size).collect();
            let expected = match text.find(&word) {
                Some(start) => (text[..start].into(), (start + word.len()).div_ceil(size)),
                None => (text.clone(), pieces.len()),
            };
            proptest::prop_assert_eq!(read(&pieces, &[&word]), expected);
        }
    }

    #[test]
    fn split_and_broken_characters_never_become_replacement_characters() {
        assert_eq!(read(&[b"a\xf0\x9f", b"\x91", b"\xa9b"], &[]).0, "a👩b");
        assert_eq!(read(&[b"\xa9a\xf0\x9f", b"b\xe4"], &[]).0, "ab");
    }
}
