//! Text to ids and back, with the special ids that a folder's files declare.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use tokenizers::ModelWrapper;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::companions::File;
use crate::{Companions, Error, Result, pieces};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pieces: Vec<Option<Box<[u8]>>>,
    specials: HashMap<String, u32>,
    bos: Option<u32>,
    end_tokens: Vec<u32>,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, and the config files beside it.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::new(&Companions::in_folder(folder)?)
    }

    pub(crate) fn new(companions: &Companions) -> Result<Self> {
        let File { path, text } = companions.tokenizer();
        let invalid = |error| Error::invalid(path, error);
        let mut inner = tokenizers::Tokenizer::from_bytes(text).map_err(invalid)?;
        // Leftovers from training must not change the ids.
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        if let ModelWrapper::BPE(bpe) = inner.get_model()
            && bpe.dropout.is_some()
        {
            let mut bpe = bpe.clone();
            bpe.dropout = None;
            inner.with_model(bpe);
        }

        let config = companions.json("config.json")?;
        let configs = [config["text_config"].clone(), config, companions.json("generation_config.json")?];
        let settings = [companions.json("tokenizer_config.json")?, companions.json("special_tokens_map.json")?];
        let named = |key: &'static str| {
            let spellings =
                settings.iter().filter_map(move |file| file[key].as_str().or(file[key]["content"].as_str()));
            spellings.filter_map(|spelling| inner.token_to_id(spelling))
        };
        let numbered = |key: &'static str| {
            let values = configs
                .iter()
                .flat_map(move |file| file[key].as_array().map_or(std::slice::from_ref(&file[key]), |ids| ids));
            values.filter_map(|id| u32::try_from(id.as_u64()?).ok())
        };
        let declared = BTreeSet::from_iter(numbered("eos_token_id").chain(named("eos_token")));
        // Mistral's own repos may declare none.
        let end_tokens =
            if declared.is_empty() { Vec::from_iter(inner.token_to_id("</s>")) } else { Vec::from_iter(declared) };

        // Whatever the post-processor puts first is the BOS. What it appends is for training.
        let probe = inner.encode("a", true).map_err(invalid)?;
        let prepended = probe.get_ids().first().copied().filter(|_| probe.get_special_tokens_mask()[0] == 1);
        let declared = named("bos_token").chain(numbered("bos_token_id")).next();
        let bos = prepended.or(declared.filter(|_| settings[0]["add_bos_token"] == true));

        let added = inner.get_added_tokens_decoder().into_iter();
        let specials = added.filter(|(_, token)| token.special).map(|(id, token)| (token.content, id)).collect();
        let pieces = pieces::table(&inner).map_err(|problem| Error::invalid(path, problem))?;
        Ok(Self { inner, pieces, specials, bos, end_tokens })
    }

    /// For a model that has none: a token for each byte, and the other ids spell their own numbers.
    pub fn placeholder(vocabulary: usize) -> Result<Self> {
        let bytes = pieces::byte_alphabet().into_iter().map(|(letter, byte)| (letter.to_string(), u32::from(byte)));
        let spellings: Vocab = bytes.chain((256..vocabulary as u32).map(|id| (format!("Ġ{id}"), id))).collect();
        let model = BPE::builder().vocab_and_merges(spellings, Vec::new()).build();
        let mut inner = tokenizers::Tokenizer::new(model.map_err(|e| Error::Tokenize(e.to_string()))?);
        let byte_level = ByteLevel::new(false, false, false);
        inner.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
        let pieces = pieces::table(&inner).map_err(Error::Tokenize)?;
        Ok(Self { inner, pieces, specials: HashMap::new(), bos: None, end_tokens: Vec::new() })
    }

    /// With `add_bos`, the ids start with exactly one BOS, if the model has one.
    pub fn encode(&self, text: &str, add_bos: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, false).map_err(|e| Error::Tokenize(e.to_string()))?;
        let (ids, bos) = (encoding.get_ids(), self.bos.filter(|_| add_bos));
        Ok(bos.into_iter().chain(ids.iter().copied().skip_while(|&id| Some(id) == bos)).collect())
    }

    /// Spells special tokens out.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|e| Error::Tokenize(e.to_string()))
    }

    /// The bytes that a token stands for in running text, which need not be whole characters.
    pub fn piece(&self, id: u32) -> Option<&[u8]> {
        self.pieces.get(id as usize)?.as_deref()
    }

    /// Ids, by spelling.
    pub fn special_tokens(&self) -> &HashMap<String, u32> {
        &self.specials
    }

    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The ids that end a reply, by the config, the generation config or the tokenizer.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}
