"""The reasons for which a node stays in fp32."""
