// Comparison of speaker names as users type them.

export const readName = (input) => input.value.normalize("NFC").trim();

// Phone keyboards substitute typographic apostrophes and quotation marks for the ASCII ones.
export const foldPunctuation = (name) => name.replace(/[‘’‛ʼ＇]/g, "'").replace(/[“”„]/g, '"');

// Returns the form in which the search box compares names: without case, accents or typographic punctuation.
export const toSearchKey = (name) =>
  foldPunctuation(name).normalize("NFD").replace(/[\u0300-\u036f]/g, "").normalize("NFC").toLowerCase();
