# The same model-written items, with the ending generated.
task: endings
dataset_path: json
dataset_kwargs:
  data_files:
    test: items.jsonl
test_split: test
output_type: generate_until
doc_to_text: "{{text}}"
doc_to_target: " {{choices[answer]}}"
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 12
  do_sample: false
  temperature: 0
metric_list:
  - metric: exact_match
