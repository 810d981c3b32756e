# WikiText-2. For the large one, add data.subset=wikitext-103-raw-v1.
name: wikitext
