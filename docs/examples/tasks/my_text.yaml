# A task for lm-evaluation-harness, with its data on the disk. Each line of the file is a document.
task: my_text
dataset_path: text
dataset_kwargs:
  data_files:
    test: data/test.txt  # from the folder in which you run the command
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{text}}"
metric_list:
  - {metric: word_perplexity, aggregation: weighted_perplexity, higher_is_better: false}
  - {metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}
